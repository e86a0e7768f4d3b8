"""Prefill and decode servers answer as a single server does, whatever becomes of the pages."""

import contextlib
import json
import random
import re
import signal
import socket
import struct
from concurrent.futures import ThreadPoolExecutor

import pytest
from harness.checkpoints import TINY
from harness.gpu import half_on
from harness.ranks import layout
from harness.router import router
from harness.server import Server, StartError, wait_until
from harness.tiny import write_config
from test_ranks import write_case

PAGE = 64
LOOPBACK = {"UCX_NET_DEVICES": "lo"}
SMALL = ["--max-num-seqs", 8, "--max-num-batched-tokens", 160, "--kv-cache-tokens", 2048]
SAMPLED = {"max_tokens": 8, "seed": 1, "ignore_eos": True, "logprobs": 0, "return_token_ids": True}


class Fleet:
    """Starts servers of one model, and stops them all at its end."""

    def __init__(self, stack, warploom):
        self._stack, self._warploom = stack, warploom

    def of(self, model, *flags, device="cpu"):
        self._model, self._flags, self._device = model, flags, device
        return self

    def single(self, *flags, ranks=""):
        launcher, parallel = layout(ranks, self._device)
        flags = ["--device", self._device, *parallel, *self._flags, *flags]
        server = Server(self._warploom, self._model, *flags, env=LOOPBACK, launcher=launcher)
        return self._stack.enter_context(server)

    def prefill(self, *flags, port=0, **options):
        server = self.single("--role", "prefill", "--kv-port", port, *flags, **options)
        server.place = re.search(r"KV pages are offered at (\S+)", server.log)[1]
        return server

    def decode(self, prefills, *flags, **options):
        peers = ",".join(prefill.place for prefill in prefills)
        return self.single("--role", "decode", "--kv-peers", peers, *flags, **options)


@pytest.fixture
def fleet(warploom):
    with contextlib.ExitStack() as stack:
        yield Fleet(stack, warploom)


@pytest.fixture
def noise(fleet, tmp_path):
    return fleet.of(write_config(tmp_path, num_hidden_layers=2), "--random-weights")


def wait_for_no_page_in_use(*servers):
    wait_until(lambda: all(server.metric("vllm:kv_cache_usage_perc") == 0 for server in servers))


def prompt(length, seed=0):
    return random.Random(seed + length).choices(range(min(TINY["vocab_size"], 256)), k=length)


def bits(answer):
    """Logprobs are FP32. The router writes them again, and can change FP64's last bit."""
    kept = [(choice["token_ids"], choice["logprobs"]) for choice in answer["choices"]]
    return json.loads(json.dumps(kept), parse_float=lambda text: struct.pack("f", float(text)))


def cached(answer):
    return answer["usage"]["prompt_tokens_details"]["cached_tokens"]


def offer(prefill, body):
    """The router's first call. Returns the body of its second."""
    first = body | {"max_tokens": 1, "kv_transfer_params": {"do_remote_decode": True}}
    return body | {"kv_transfer_params": prefill.complete(**first)["kv_transfer_params"]}


def kill(server):
    server.expects_failure = True
    server.process.kill()
    server.process.wait()


def test_through_the_router_a_real_model_keeps_its_bits(fleet, smollm):
    fleet.of(smollm, "--served-model-name", "smollm")
    single, prefill = fleet.single(), fleet.prefill()
    decodes = [fleet.decode([prefill]), fleet.decode([prefill])]

    def call(index):
        text = f"Case {index}. " + "The sky is blue because air scatters light. " * (8 + 3 * index)
        chat = {"messages": [{"role": "user", "content": text}], "logprobs": True}
        path, body = [("completions", {"prompt": text}), ("chat/completions", chat)][index // 2 % 2]
        return f"/v1/{path}", SAMPLED | {"model": "smollm"} | body

    calls = [call(index) for index in range(6)]
    expected = [single.post(path, body).json() for path, body in calls]
    with router([prefill], decodes) as client, ThreadPoolExecutor(5) as pool:

        def send(call):
            return client.post(call[0], json=call[1]).raise_for_status().json()

        answers = [send(calls[0]), *pool.map(send, calls[1:])]
        assert [bits(answer) for answer in answers] == [bits(answer) for answer in expected]
        lengths = [answer["usage"]["prompt_tokens"] for answer in expected]
        received = [decode.metric("warploom:kv_pages_received_total") for decode in decodes]
        assert sum(received) == sum((length - 1) // PAGE for length in lengths)
        assert min(received) > 0

        path, body = call(6)
        lines = client.post(path, json=body | {"stream": True}).text.splitlines()
        chunks = [json.loads(line[6:]) for line in lines if line.startswith("data: {")]
        streamed = "".join(chunk["choices"][0]["delta"].get("content") or "" for chunk in chunks)
        assert streamed == single.post(path, body).json()["choices"][0]["message"]["content"]

        body = SAMPLED | {"model": "smollm", "prompt": "Hi there", "prompt_logprobs": 0}
        ours, theirs = (it.post("/v1/completions", json=body).json() for it in (client, single))
        assert bits(ours) == bits(theirs)
        assert len(ours["choices"][0]["prompt_logprobs"]) == 2

        body = {"model": "smollm", "input": "Hi. " * 80, "temperature": 0, "max_output_tokens": 4}
        ours, theirs = (it.post("/v1/responses", json=body).json() for it in (client, single))
        assert ours["output"][0]["content"] == theirs["output"][0]["content"]
    assert [decode.metric("warploom:kv_transfers_failed_total") for decode in decodes] == [0, 0]
    taken = sum(decode.metric("warploom:kv_pages_received_total") for decode in decodes)
    assert prefill.metric("warploom:kv_pages_sent_total") == taken > sum(received)
    wait_for_no_page_in_use(prefill, *decodes)


@pytest.mark.parametrize(
    ("case", "giver", "taker", "flags"),
    [
        ("qwen3-mixed-layers", "pp2", "dp2", ["--kv-cache-dtype", "fp8"]),
        ("deepseek_v2-yarn-groups-old", "dp2-ep", "pp2", []),
        ("gpt_oss-mxfp4-old", "tp2", "tp2", ["--no-enable-prefix-caching"]),
    ],
)
def test_the_decode_server_computes_a_page_at_most(
    fleet, tmp_path, device, case, giver, taker, flags
):
    fleet.of(
        write_case(tmp_path, case)[0], "--dtype", half_on(device), *SMALL, *flags, device=device
    )
    single = fleet.single(ranks=giver if "tp" in giver else "")
    prefill = fleet.prefill(*["--kv-overlap"] * ("pp" in giver), ranks=giver)
    decode = fleet.decode([prefill], ranks=taker)
    lengths = [5, PAGE, PAGE + 1, 2 * PAGE, 330]
    body = SAMPLED | {"prompt": [prompt(length) for length in lengths]}
    answer = decode.complete(**offer(prefill, body))
    assert bits(answer) == bits(single.complete(**body))
    assert cached(answer) == sum((length - 1) // PAGE * PAGE for length in lengths)
    wait_for_no_page_in_use(prefill, decode)


# The keys and values of a first layer come before any sum over ranks.
@pytest.mark.parametrize(("giver", "taker"), [("tp4-n2", "tp3"), ("", "tp8-n2")])
def test_between_tensor_sizes(fleet, tmp_path, giver, taker):
    sizes = {"hidden_size": 512, "num_attention_heads": 8, "num_key_value_heads": 4}
    fleet.of(write_config(tmp_path, **sizes), "--random-weights", *SMALL)
    prefill = fleet.prefill(ranks=giver)
    decode = fleet.decode([prefill], ranks=taker)
    body = SAMPLED | {"prompt": prompt(330)}
    answer = decode.complete(**offer(prefill, body))
    assert cached(answer) == 5 * PAGE
    assert bits(answer) == bits(decode.complete(**body, cache_salt="computed here"))


@pytest.mark.sanitize
def test_pages_move_only_where_the_decode_server_lacks_them(noise):
    prefill = noise.prefill()
    decode = noise.decode([prefill])
    shorter = SAMPLED | {"prompt": prompt(400)[:200], "n": 3}
    longer = SAMPLED | {"prompt": prompt(400)}
    scored = longer | {"echo": True}
    for body, received in (shorter, 3), (longer, 6), (longer, 6), (scored, 6):
        answer = decode.complete(**offer(prefill, body))
        assert bits(answer) == bits(prefill.complete(**body))
        assert decode.metric("warploom:kv_pages_received_total") == received
        wait_for_no_page_in_use(prefill, decode)
    assert prefill.metric("warploom:kv_offers_expired_total") == 0


@pytest.mark.sanitize
def test_unclaimed_pages_expire_and_make_room(noise):
    prefill = noise.prefill("--kv-timeout", 0.2, "--kv-cache-tokens", 512)
    decode = noise.decode([prefill])
    bodies = [SAMPLED | {"prompt": prompt(400, seed)} for seed in range(3)]
    offers = [offer(prefill, body) for body in bodies]  # The cache holds one at a time.
    wait_for_no_page_in_use(prefill)
    assert prefill.metric("warploom:kv_offers_expired_total") == 3
    assert bits(decode.complete(**offers[0])) == bits(prefill.complete(**bodies[0]))
    assert "its prefill server does not have them" in decode.log


def test_abandoned_offers_yield_to_a_prompt_that_needs_their_room(noise):
    prefill = noise.prefill("--kv-timeout", 3600, "--kv-cache-tokens", 512, "--stall-timeout", 1)
    offer(prefill, {"prompt": prompt(400)})
    with ThreadPoolExecutor(1) as pool:
        second = pool.submit(offer, prefill, {"prompt": prompt(400, 1)})
        wait_until(lambda: prefill.get("/health").raise_for_status() and second.done())
    assert prefill.metric("warploom:kv_offers_expired_total") == 1
    assert cached(noise.decode([prefill]).complete(**second.result())) == 6 * PAGE


def test_samples_that_wait_for_their_prompt_hold_up_no_other_request(noise):
    prefill = noise.prefill()
    decode = noise.decode([prefill], "--kv-timeout", 3600)
    assert cached(decode.complete(**offer(prefill, {"prompt": prompt(100)}))) == PAGE
    samples = offer(prefill, {"prompt": prompt(200), "n": 2})
    prefill.process.send_signal(signal.SIGSTOP)
    with ThreadPoolExecutor(1) as pool:
        waiting = pool.submit(decode.complete, **samples)
        try:
            wait_until(lambda: decode.metric("vllm:num_requests_waiting") == 2)
            decode.complete(prompt=prompt(5))
        finally:
            prefill.process.send_signal(signal.SIGCONT)
        assert cached(waiting.result()) == 3 * PAGE


@pytest.mark.parametrize("fate", [signal.SIGKILL, signal.SIGSTOP])
def test_a_lost_prefill_server_loses_no_request_and_no_page(noise, fate):
    prefill = noise.prefill()
    decode = noise.decode([prefill], "--kv-timeout", 60 if fate == signal.SIGKILL else 2)
    bodies = [SAMPLED | {"prompt": prompt(300, seed)} for seed in range(6)]
    expected = [bits(prefill.complete(**body)) for body in bodies]
    offers = [offer(prefill, body) for body in bodies]
    assert cached(decode.complete(**offers[0])) == 4 * PAGE

    prefill.process.send_signal(signal.SIGSTOP)
    with ThreadPoolExecutor(3) as pool:
        waiting = pool.map(lambda body: bits(decode.complete(**body)), offers[1:4])
        if fate == signal.SIGKILL:
            wait_until(lambda: decode.metric("vllm:num_requests_waiting") == 3)
            kill(prefill)
        assert list(waiting) == expected[1:4]
    kill(prefill)
    assert bits(decode.complete(**offers[4])) == expected[4]
    assert decode.metric("warploom:kv_transfers_failed_total") == 4
    wait_for_no_page_in_use(decode)

    again = noise.prefill(port=prefill.place.rpartition(":")[2])
    assert offer(again, bodies[5]) == offers[5]  # The router remembers the server's name.
    assert cached(decode.complete(**offers[5])) == 4 * PAGE


def test_behind_the_router_a_prefill_server_may_die_once_it_has_answered(noise):
    prefill = noise.prefill()
    decode = noise.decode([prefill])
    bodies = [SAMPLED | {"prompt": prompt(300, seed)} for seed in range(2)]
    expected = [bits(prefill.complete(**body)) for body in bodies]
    with router([prefill], [decode]) as client, ThreadPoolExecutor(1) as pool:
        assert bits(client.post("/v1/completions", json=bodies[0]).json()) == expected[0]
        decode.process.send_signal(signal.SIGSTOP)
        response = pool.submit(client.post, "/v1/completions", json=bodies[1])
        wait_until(lambda: prefill.log.count("path=/v1/completions status=200") == 4)
        kill(prefill)
        decode.process.send_signal(signal.SIGCONT)
        assert bits(response.result().json()) == expected[1]
    assert decode.metric("warploom:kv_transfers_failed_total") == 1
    wait_for_no_page_in_use(decode)


def test_with_overlap_the_router_calls_both_servers_at_once(noise):
    prefill = noise.prefill("--kv-overlap", "--max-num-batched-tokens", 100)
    decode = noise.decode([prefill])
    bodies = [SAMPLED | {"prompt": prompt(300, seed)} for seed in range(2)]
    with router([prefill], [decode]) as client, ThreadPoolExecutor(1) as pool:
        client.post("/v1/completions", json=bodies[0]).raise_for_status()  # It learns the mode.
        prefill.process.send_signal(signal.SIGSTOP)
        response = pool.submit(client.post, "/v1/completions", json=bodies[1])
        wait_until(lambda: decode.metric("vllm:num_requests_waiting") == 1)
        prefill.process.send_signal(signal.SIGCONT)
        assert bits(response.result().json()) == bits(prefill.complete(**bodies[1]))
    assert decode.metric("warploom:kv_pages_received_total") == 8


@pytest.mark.sanitize
def test_a_decode_server_takes_only_from_its_own_peers(noise):
    listed, other = noise.prefill(), noise.prefill()
    decode = noise.decode([listed])
    body = SAMPLED | {"prompt": prompt(200)}
    named = offer(other, body)
    assert bits(decode.complete(**named)) == bits(other.complete(**body))
    assert other.metric("warploom:kv_pages_sent_total") == 0
    assert "none of --kv-peers" in decode.log

    with socket.create_server(("127.0.0.1", 0)) as bait:
        named = offer(listed, SAMPLED | {"prompt": prompt(201)})
        named["kv_transfer_params"]["remote_port"] = bait.getsockname()[1]
        assert cached(decode.complete(**named)) == 3 * PAGE
        bait.setblocking(False)
        with pytest.raises(BlockingIOError):
            bait.accept()

    named["kv_transfer_params"]["remote_engine_id"] = None
    refusal = decode.post("/v1/completions", named)
    assert refusal.status_code == 400
    assert "kv_transfer_params.remote_engine_id" in refusal.text


def test_other_weights_of_the_same_shape_give_no_pages(fleet, tmp_path):
    folder, _ = write_case(tmp_path, "gpt2-tied")
    prefill = fleet.of(folder).prefill()
    tuned = tmp_path / "tuned"
    tuned.mkdir()
    (tuned / "config.json").write_bytes((folder / "config.json").read_bytes())
    weights = bytearray((folder / "model.safetensors").read_bytes())
    weights[8 + int.from_bytes(weights[:8], "little")] ^= 1
    (tuned / "model.safetensors").write_bytes(weights)
    decode = fleet.of(tuned).decode([prefill])
    assert cached(decode.complete(**offer(prefill, SAMPLED | {"prompt": prompt(200)}))) == 0
    assert re.search(rf"{prefill.place} runs .* gpt2 .*, and this server", decode.log)
    wait_for_no_page_in_use(prefill, decode)


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--role", "decode"], "--role decode and --kv-peers need each other"),
        (["--kv-peers", "a:1"], "--role decode and --kv-peers need each other"),
        (["--role", "decode", "--kv-peers", "http://a:1"], "give each as HOST:PORT"),
        (["--kv-port", 1], "--kv-port and --kv-overlap are only for --role prefill"),
        (["--role", "prefill", "--kv-timeout", 0], "--kv-timeout is 0"),
        (["--role", "prefill", "--enable-admin"], "with --role the model cannot change"),
    ],
)
def test_flags_that_do_not_suit_the_role_are_refused(noise, flags, cause):
    with pytest.raises(StartError, match=cause):
        noise.single(*flags)


def test_a_port_in_use_is_named(noise):
    with (
        socket.create_server(("127.0.0.1", 0)) as other,
        pytest.raises(StartError, match="choose another --kv-port"),
    ):
        noise.prefill(port=other.getsockname()[1])
