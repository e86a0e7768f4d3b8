"""API keys, pages of other origins, and the admin routes."""

import pytest
from harness.server import Server, StartError
from harness.wire import SHORT

pytestmark = pytest.mark.sanitize

ALICE = {"Authorization": "Bearer alice-key"}
BOB = {"x-api-key": "bob-key"}
FRIEND = "https://friend.test"
COMPLETIONS = "/v1/completions"
ADMIN_ROUTES = [
    ("POST", "/inferences/tensorrtllm/loadmodel"),
    ("POST", "/inferences/tensorrt-llm/loadmodel"),
    ("POST", "/inferences/tensorrtllm/unloadmodel"),
    ("POST", "/inferences/tensorrt-llm/unloadmodel"),
    ("DELETE", "/processmanager/destroy"),
    ("DELETE", "/inferences/processmanager/destroy"),
]


@pytest.fixture(scope="module")
def server(warploom, tiny):
    keys = ("--api-key", "alice-key", "--api-key", "bob-key")
    origins = ("--allowed-origins", f'["http://[::1]:3000", "{FRIEND}/"]')
    with Server(warploom, None, *keys, tiny, "--random-weights", *origins) as server:
        yield server


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        (ALICE, 200),
        (BOB, 200),
        ({"Authorization": "bearer  bob-key"}, 200),
        (ALICE | {"x-api-key": "none"}, 200),
        ({}, 401),
        ({"Authorization": "Bearer"}, 401),
        ({"Authorization": "alice-key"}, 401),
        ({"Authorization": "Bearer alice"}, 401),
        ({"Authorization": "Bearer alice-keyalice-key"}, 401),
        ({"x-api-key": "Bob-key"}, 401),
    ],
)
def test_keys(server, headers, status):
    assert server.post(COMPLETIONS, SHORT, headers=headers).status_code == status
    assert "-key" not in server.log


def test_only_probes_and_the_page_need_no_key(server):
    for path in ("/", "/health", "/ping", "/healthz", "/metrics"):
        assert server.get(path, headers={"Accept": "text/html"}).status_code == 200
    assert server.get("/v1/models").headers["www-authenticate"] == "Bearer"
    for path in ("/", "/generate", "/tokenize", "/chat_tokenize", "/v1/messages", "/v1/responses"):
        assert server.post(path, {"inputs": "Hi"}).status_code == 401


def test_a_key_has_a_prefix_cache_of_its_own(server):
    def cached(headers, **fields):
        body = SHORT | {"prompt": list(range(100))} | fields
        usage = server.post(COMPLETIONS, body, headers=headers).json()["usage"]
        return usage["prompt_tokens_details"]["cached_tokens"]

    assert [cached(key) for key in (ALICE, BOB, ALICE, BOB)] == [0, 0, 64, 64]
    assert [cached(key, cache_salt="0:") for key in (ALICE, BOB, BOB)] == [0, 0, 64]


def test_a_key_from_the_environment_and_an_empty_one(warploom):
    with Server(warploom, None, env={"VLLM_API_KEY": "bob-key"}) as server:
        assert [server.get("/v1/models", headers=h).status_code for h in ({}, BOB)] == [401, 200]
    with pytest.raises(StartError, match="--api-key"), Server(warploom, None, "--api-key", ""):
        pass


@pytest.mark.parametrize("origin", [FRIEND, "http://[::1]:3000"])
def test_an_allowed_page_passes_preflight_and_can_read_every_answer(server, origin):
    asked = {
        "Origin": origin,
        "Access-Control-Request-Method": "POST",
        "Access-Control-Request-Headers": "authorization,content-type",
    }
    preflight = server.request("OPTIONS", COMPLETIONS, headers=asked)
    assert preflight.headers["access-control-allow-methods"] == "POST"
    assert preflight.headers["access-control-allow-headers"] == "authorization,content-type"
    page = {"Origin": origin}
    answers = [
        preflight,
        server.post(COMPLETIONS, SHORT | {"stream": True}, headers=ALICE | page),
        server.post(COMPLETIONS, SHORT, headers=page),
    ]
    assert [answer.status_code for answer in answers] == [200, 200, 401]
    assert {answer.headers["access-control-allow-origin"] for answer in answers} == {origin}


@pytest.mark.parametrize("origin", [FRIEND + ".other.test", "http://friend.test", "null"])
def test_other_pages_are_refused(server, origin):
    headers = ALICE | {"Origin": origin, "Access-Control-Request-Method": "POST"}
    for method in ("OPTIONS", "POST"):
        answer = server.request(method, COMPLETIONS, json=SHORT, headers=headers)
        assert answer.status_code == 403
        assert "access-control-allow-origin" not in answer.headers


def test_the_servers_own_page_is_answered_also_behind_a_proxy(server):
    proxied = {"Origin": "https://proxy.test", "Sec-Fetch-Site": "same-origin"}
    for page in ({"Origin": server.url}, proxied):
        assert server.post(COMPLETIONS, SHORT, headers=ALICE | page).status_code == 200


def test_admin_routes_are_off_by_default(server):
    for method, path in ADMIN_ROUTES:
        assert server.request(method, path).status_code == 401
        answer = server.request(method, path, headers=ALICE)
        assert answer.status_code == 403
        assert "--enable-admin" in answer.json()["message"]


def test_admin_routes_answer_no_page(warploom, tiny):
    pages = [
        {"Origin": FRIEND},
        {"Origin": "null"},
        {"Origin": "http://rebound.test:8000", "Host": "rebound.test:8000"},
        {"Sec-Fetch-Site": "cross-site"},
    ]
    flags = ("--random-weights", "--enable-admin", "--allowed-origins", "*")
    with Server(warploom, tiny, *flags) as server:
        for method, path in ADMIN_ROUTES:
            assert server.get(path).status_code == 405  # An image's address must do nothing.
            for page in pages:
                preflight = page | {"Access-Control-Request-Method": method}
                for verb, headers in ((method, page), ("OPTIONS", preflight)):
                    assert server.request(verb, path, headers=headers).status_code == 403
        assert server.post(COMPLETIONS, SHORT, headers=pages[0]).status_code == 200
