"""The page at `/`, in Chromium."""

import json
import re
import shutil

import httpx
import pytest
from harness.server import Server

playwright = pytest.importorskip("playwright.sync_api")
expect = playwright.expect

CHROMIUM_FLAGS = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
]
CHAT = "**/v1/chat/completions"
MARKUP = '<b id="x">bold</b> &amp; <img src="x" onerror="document.title = 1"> 日本'

expect.set_options(timeout=60_000)


@pytest.fixture(scope="module")
def browser():
    if (chromium := shutil.which("chromium")) is None:
        pytest.skip("chromium is not on PATH")
    with playwright.sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=chromium, args=CHROMIUM_FLAGS)


@pytest.fixture
def page(browser):
    """A script's error or a breach of the page's security policy fails the test."""
    faults = []
    with browser.new_context() as context:
        page = context.new_page()
        page.on("pageerror", lambda error: faults.append(error))
        page.on("console", lambda line: "Policy" in line.text and faults.append(line.text))
        yield page
    assert faults == []


@pytest.fixture
def chat(page, smollm_server):
    page.goto(smollm_server.url)
    expect(button(page, "Send")).to_be_enabled()
    return page


def button(page, name):
    return page.get_by_role("button", name=name)


def say(page, text):
    """Returns the body of the request."""
    page.get_by_label("Message").fill(text)
    with page.expect_request(CHAT) as sent:
        page.keyboard.press("Enter")
    return sent.value.post_data_json


def finished_answer(page):
    turn = page.get_by_role("article").last
    expect(turn.locator("footer")).not_to_be_empty()
    return turn.locator(".answer").text_content()


def add_to_requests(page, **fields):
    def forward(route):
        route.continue_(post_data=json.dumps(route.request.post_data_json | fields))

    page.route(CHAT, forward)


def answer_with(page, *events):
    lines = (event if isinstance(event, str) else json.dumps(event) for event in events)
    body = "".join(f"data: {line}\n\n" for line in lines)
    page.route(CHAT, lambda route: route.fulfill(content_type="text/event-stream", body=body))


def delta(**fields):
    return {"choices": [{"delta": fields}]}


def reading(page, chart, series):
    figure = page.get_by_role("figure").filter(has_text=chart)
    return figure.locator("dl div").filter(has_text=series).locator("dd")


def test_only_a_browser_gets_the_page(smollm_server):
    with httpx.Client(base_url=smollm_server.url, trust_env=False) as client:
        health = client.get("/")
        page = client.get("/", headers={"Accept": "text/html,*/*;q=0.8"})
    assert (health.status_code, health.text) == (200, smollm_server.get("/health").text)
    assert page.headers["Content-Type"] == "text/html; charset=utf-8"
    policy = page.headers["Content-Security-Policy"]
    assert policy.startswith("default-src 'none';")
    assert {source for rule in policy.split(";") for source in rule.split()[1:]} == {
        "'none'",
        "'self'",
        "'script'",
    }


def test_a_conversation_with_settings_is_what_the_api_gives(chat, smollm_server):
    chat.get_by_text("Settings").click()
    chat.get_by_label("Temperature").fill("0")
    chat.get_by_label("Max tokens").fill("6")
    chat.get_by_label("System prompt").fill("Be brief.")
    messages = [{"role": "system", "content": "Be brief."}]
    for question in ("What is the capital of France?", "And of Italy?"):
        messages.append({"role": "user", "content": question})
        assert say(chat, question)["messages"] == messages
        shown = finished_answer(chat)
        body = {"messages": messages, "temperature": 0, "max_tokens": 6}
        [choice] = smollm_server.post("/v1/chat/completions", body).json()["choices"]
        assert shown == choice["message"]["content"] != ""
        messages.append({"role": "assistant", "content": shown})
    expect(chat.locator("footer").first).to_contain_text("Reached the token limit · 6 tokens")

    button(chat, "New chat").click()
    assert say(chat, "Hi")["messages"] == [messages[0], {"role": "user", "content": "Hi"}]


def test_html_from_the_user_and_the_model_stays_text(chat):
    add_to_requests(chat, structured_outputs={"choice": [MARKUP]})
    say(chat, MARKUP)
    assert finished_answer(chat) == chat.locator(".question").text_content() == MARKUP
    assert chat.locator("article p *").count() == 0


def test_reasoning_is_folded_and_stays_text(chat):
    answer_with(chat, delta(reasoning=MARKUP), delta(content="Four."), "[DONE]")
    say(chat, "Two and two?")
    expect(chat.locator(".answer")).to_have_text("Four.")
    expect(chat.locator(".reasoning")).to_be_hidden()
    chat.get_by_text("Reasoning").press("Enter")
    expect(chat.get_by_text(MARKUP)).to_be_visible()


@pytest.mark.parametrize("how", ["button", "key"])
def test_the_charts_follow_a_reply_until_it_is_stopped(chat, how):
    running = reading(chat, "Requests", "running")
    expect(running).to_have_text("0")
    add_to_requests(chat, ignore_eos=True)
    say(chat, "Tell a long story.")
    expect(chat.locator(".answer")).not_to_be_empty()
    expect(running).to_have_text("1")
    for chart, series in [
        ("Output", "tokens a second"),
        ("Time to first token", "mean"),
        ("Time between tokens", "mean"),
        ("KV cache", "in use"),
    ]:
        expect(reading(chat, chart, series)).to_have_text(re.compile("[1-9]"))

    if how == "button":
        button(chat, "Stop").click()
    else:
        chat.keyboard.press("Escape")
    expect(chat.locator("footer")).to_have_text("Stopped")
    expect(chat.get_by_label("Message")).to_be_focused()
    expect(running).to_have_text("0")
    partial = finished_answer(chat)
    assert say(chat, "Go on.")["messages"][1] == {"role": "assistant", "content": partial}


def test_the_charts_show_changes_and_not_totals(page, smollm_server):
    """Each poll finds 4 more first tokens, which took a second in all."""
    polls = iter(range(10_000))

    def metrics(route):
        n = next(polls)
        labels = '{model_name="a} 7",engine="0"}'
        lines = [
            f"vllm:time_to_first_token_seconds_sum{labels} {100 + n}",
            f"vllm:time_to_first_token_seconds_count{labels} {10 + 4 * n}",
            f"vllm:generation_tokens_total{labels} 5000",
            f"vllm:num_requests_waiting{labels} 3",
            f"vllm:kv_cache_usage_perc{labels} 1.5e-3",
        ]
        route.fulfill(body="\n".join(lines))

    page.route("**/metrics", metrics)
    page.goto(smollm_server.url)
    expect(reading(page, "Time to first token", "mean")).to_have_text("250 ms")
    expect(reading(page, "Output", "tokens a second")).to_have_text("0")
    expect(reading(page, "Requests", "queued")).to_have_text("3")
    expect(reading(page, "KV cache", "in use")).to_have_text("0.15%")
    expect(reading(page, "KV cache", "prefix hits")).to_have_text("–")


def test_a_refused_message_is_kept(chat, smollm_server):
    add_to_requests(chat, top_p=7)
    body = say(chat, "Hello") | {"top_p": 7}
    refusal = smollm_server.post("/v1/chat/completions", body).json()["error"]["message"]
    expect(chat.get_by_role("alert")).to_contain_text(refusal)
    expect(chat.get_by_label("Message")).to_have_value("Hello")
    expect(chat.get_by_role("article")).to_have_count(0)


@pytest.mark.parametrize(
    ("ending", "cause"),
    [([{"error": {"message": MARKUP}}], MARKUP), ([], "the connection to the server broke")],
    ids=["error", "cut"],
)
def test_a_broken_reply_keeps_its_text_and_says_why(chat, ending, cause):
    answer_with(chat, delta(content="Once upon"), *ending)
    say(chat, "Hello")
    assert finished_answer(chat) == "Once upon"
    expect(chat.get_by_role("alert")).to_contain_text(cause)


def test_a_phone_shows_the_chat_or_the_charts(chat):
    chat.set_viewport_size({"width": 320, "height": 600})
    answer_with(chat, delta(content="long" * 500), "[DONE]")
    say(chat, "Hello")
    expect(chat.locator(".answer")).not_to_be_empty()
    assert chat.locator(".answer").bounding_box()["width"] <= 320
    expect(button(chat, "Send")).to_be_in_viewport(ratio=1)
    expect(chat.get_by_role("figure")).to_have_count(0)
    button(chat, "Metrics").click()
    expect(chat.get_by_role("figure").first).to_be_in_viewport(ratio=1)


def test_asks_for_the_api_key_by_keyboard(page, warploom, tiny_chat):
    with Server(warploom, tiny_chat, "--random-weights", "--api-key", "sesame") as server:
        page.goto(server.url)
        for heading, key in ("An API key is needed", "wrong"), ("That API key is wrong", "sesame"):
            expect(page.get_by_role("heading", name=heading)).to_be_visible()
            expect(page.get_by_label("API key")).to_be_focused()
            page.keyboard.type(key + "\n")
        expect(page.get_by_label("Message")).to_be_focused()
        page.keyboard.press("Tab")
        page.keyboard.press("Tab")
        page.keyboard.press("Enter")  # Opens the settings.
        page.get_by_label("Max tokens").fill("2")
        say(page, "Hello")
        expect(page.locator("footer")).to_contain_text("2 tokens")


def test_says_that_no_model_is_loaded_and_then_that_the_server_is_gone(page, warploom):
    with Server(warploom, None) as server:
        page.goto(server.url)
        expect(page.get_by_role("heading", name="No model is loaded")).to_be_visible()
        expect(button(page, "Send")).to_be_disabled()
    expect(page.get_by_role("heading", name="The server cannot be reached")).to_be_visible()


def test_says_that_the_model_has_no_chat_template(page, warploom, tiny_chat, tmp_path):
    for name in ("config.json", "tokenizer.json"):
        (tmp_path / name).symlink_to(tiny_chat / name)
    with Server(warploom, tmp_path, "--random-weights", "--served-model-name", MARKUP) as server:
        page.goto(server.url)
        expect(page.get_by_text("has no chat template")).to_be_visible()
        expect(page.get_by_role("status")).to_have_text(MARKUP)
        expect(button(page, "Send")).to_be_disabled()
