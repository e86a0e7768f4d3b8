"""The Python package, from its wheel."""

import asyncio
import json
import os
import re
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from harness.server import wait_until
from harness.tiny import CONTEXT

ROOT = Path(__file__).resolve().parents[2]
EXAMPLE = ROOT / "examples/python/generate.py"
MESSAGES = [{"role": "user", "content": "What is the capital of France?"}]
# So long that no test ever lets it finish.
ENDLESS = {"n": 8, "max_tokens": CONTEXT - 8, "ignore_eos": True}


@pytest.fixture(scope="module")
def real(wl, smollm):
    with wl.LLM(smollm, device="cpu") as llm:
        yield llm


@pytest.fixture
def llm(wl, tiny):
    with wl.LLM(tiny, device="cpu", random_weights=True) as llm:
        yield llm


def python(site, *arguments, **options):
    env = os.environ | {"PYTHONPATH": str(site), "CUDA_VISIBLE_DEVICES": ""}
    command = [sys.executable, *arguments]
    done = subprocess.run(command, env=env, capture_output=True, text=True, timeout=200, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done


def assert_cancelled(llm):
    wait_until(lambda: llm.stats().running_requests + llm.stats().waiting_requests == 0)
    assert llm.stats().generated_tokens < ENDLESS["n"] * ENDLESS["max_tokens"]
    assert llm.stats().pages_in_use == 0


def test_the_example_gives_the_servers_tokens(site, smollm, smollm_server):
    prompt = "The capital of France is"
    body = {"temperature": 0, "max_tokens": 16, "logprobs": 0, "return_tokens_as_token_ids": True}
    [choice] = smollm_server.complete(prompt=prompt, **body)["choices"]
    ids = " ".join(token.removeprefix("token_id:") for token in choice["logprobs"]["tokens"])
    done = python(site, "-X", "importtime", EXAMPLE, smollm, prompt)
    assert done.stdout == f"{choice['text']}\n{ids}\n"
    assert "1/1" in done.stderr
    assert not re.search(r"\| +(torch|transformers|numpy)$", done.stderr, re.MULTILINE)


def test_mypy_accepts_the_package_and_what_imports_it(site):
    assert (site / "warploom/py.typed").exists()
    settings = f"--config-file={ROOT}/pyproject.toml"
    python(site, "-m", "mypy", settings, EXAMPLE, ROOT / "bench/upkeep.py", "warploom", cwd=site)


def test_seeded_chats_match_the_server(wl, real, smollm_server):
    settings = {"n": 2, "seed": 7, "temperature": 1.5, "max_tokens": 6}
    body = {"messages": MESSAGES, "logprobs": True, "top_logprobs": 2, **settings}
    expected = smollm_server.post("/v1/chat/completions", body).json()
    [output] = real.chat(MESSAGES, wl.SamplingParams(logprobs=2, **settings))
    assert len(output.prompt_token_ids) == expected["usage"]["prompt_tokens"]
    for reply, choice in zip(output.outputs, expected["choices"], strict=True):
        assert (reply.index, reply.text) == (choice["index"], choice["message"]["content"])
        assert reply.finish_reason == choice["finish_reason"]
        scores = choice["logprobs"]["content"]
        for token, ours, theirs in zip(reply.token_ids, reply.logprobs, scores, strict=True):
            assert ours[token].logprob == pytest.approx(theirs["logprob"])
            [best] = (entry for entry in ours.values() if entry.rank == 1)
            assert best.decoded_token == theirs["top_logprobs"][0]["token"]
        assert reply.cumulative_logprob == pytest.approx(sum(s["logprob"] for s in scores))


def test_stops_formats_and_streamed_chats(wl, real):
    stop = wl.SamplingParams(temperature=0, stop="Paris")
    reply = real.chat([MESSAGES], stop)[0].outputs[0]
    assert (reply.finish_reason, reply.stop_reason) == ("stop", "Paris")
    assert reply.text == "The capital of France is "
    assert "".join(piece.text for piece in real.stream(wl.Chat(MESSAGES), stop)) == reply.text

    schema = wl.StructuredOutputsParams(json={"enum": ["é", "ü"]})
    [output] = real.generate("A letter:", wl.SamplingParams(structured_outputs=schema, seed=1))
    assert json.loads(output.outputs[0].text) in ("é", "ü")
    assert real.detokenize(real.tokenize("A letter:")) == output.prompt


def test_outputs_keep_the_order_of_the_prompts(wl, llm, capsys):
    prompts = [[1, 2, 3], {"prompt_token_ids": [4, 5]}]
    params = [
        wl.SamplingParams(max_tokens=9, allowed_token_ids=[7], n=2),
        wl.SamplingParams(max_tokens=2, logit_bias={8: 100}, prompt_logprobs=0),
    ]
    first, second = llm.generate(prompts, params, use_tqdm=False)
    assert [reply.token_ids for reply in first.outputs] == [[7] * 9] * 2
    assert (second.prompt_token_ids, second.outputs[0].token_ids) == ([4, 5], [8, 8])
    assert [scores and list(scores) for scores in second.prompt_logprobs] == [None, [5]]
    assert (second.outputs[0].logprobs, second.outputs[0].finish_reason) == (None, "length")
    assert llm.generate([], use_tqdm=False) == []
    assert capsys.readouterr().err == ""


def test_threads_tasks_and_streams_agree(wl, llm):
    params = wl.SamplingParams(seed=3, temperature=1, ignore_eos=True)
    prompts = [[token] for token in range(8)]
    expected = [output.outputs[0].token_ids for output in llm.generate(prompts, params)]

    def streamed(prompt):
        return [token for piece in llm.stream(prompt, params) for token in piece.token_ids]

    async def both(prompt):
        tokens = [t async for piece in llm.stream_async(prompt, params) for t in piece.token_ids]
        assert (await llm.generate_async(prompt, params)).outputs[0].token_ids == tokens
        return tokens

    async def gathered():
        return await asyncio.gather(*map(both, prompts))

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(streamed, prompts)) == expected
    assert asyncio.run(gathered()) == expected


@pytest.mark.parametrize(
    ("prompt", "settings", "error", "cause"),
    [
        ([999], {}, ValueError, "999"),
        ("text", {}, ValueError, "tokenizer"),
        ({"promt": "x"}, {}, ValueError, "promt"),
        ([1], {"temperature": -1}, ValueError, "temperature"),
        ([1], {"temperature": "hot"}, TypeError, "temperature"),
        ([1], {"max_tokens": -1}, ValueError, "max_tokens"),
        (
            [1],
            {"min_tokens": 1, "allowed_token_ids": [7], "stop_token_ids": [7]},
            ValueError,
            r"requests\[1\]: .*allow no token",
        ),
        ([1], {"n": 0}, ValueError, "n must"),
        ([1], {"stop": "a\0b"}, ValueError, "stop"),
    ],
)
def test_one_bad_request_refuses_the_call(wl, llm, prompt, settings, error, cause):
    with pytest.raises(error, match=cause):
        llm.generate([[1], prompt], [wl.SamplingParams(), wl.SamplingParams(**settings)])
    llm.generate([1], wl.SamplingParams(max_tokens=3, ignore_eos=True))
    wait_until(lambda: llm.stats().generated_tokens == 3)


def test_speculation_reaches_the_engine(wl, tiny):
    options = {"device": "cpu", "random_weights": True, "num_speculative_tokens": 2}
    wl.LLM(tiny, speculate="ngram", **options).shutdown()
    with pytest.raises(ValueError, match="needs --speculate"):
        wl.LLM(tiny, **options)


def test_quantization_reaches_the_engine(wl, tiny, caplog):
    options = {"device": "cpu", "random_weights": True}
    with caplog.at_level("INFO", "warploom"):
        wl.LLM(tiny, quantization="int8", kv_cache_dtype="fp8", **options).shutdown()
    assert "int8 weights, fp8 cache" in caplog.text
    with pytest.raises(ValueError, match="quantization is 'awq'"):
        wl.LLM(tiny, quantization="awq", **options)


@pytest.mark.parametrize(
    ("option", "value", "cause"),
    [
        ("tensor_parallel_size", 2, "tensor-parallel-size is 2, but the model has only 1 heads"),
        ("pipeline_parallel_size", 2, "pipeline-parallel-size is 2"),
        ("data_parallel_size", -1, "data-parallel-size is -1"),
        ("enable_expert_parallel", True, "needs a model with experts"),
    ],
)
def test_parallel_sizes_reach_the_engine(wl, tiny, option, value, cause):
    with pytest.raises(ValueError, match=cause):
        wl.LLM(tiny, device="cpu", random_weights=True, **{option: value})


def test_a_bad_model_is_named(wl, tmp_path):
    with pytest.raises(ValueError, match=r"config\.json"):
        wl.LLM(tmp_path)


def test_ctrl_c_cancels_while_other_threads_run(wl, llm):
    def interrupt():
        # It sees work in progress only if generating leaves the GIL free.
        wait_until(lambda: llm.stats().generated_tokens)
        os.kill(os.getpid(), signal.SIGINT)

    with pytest.raises(KeyboardInterrupt):
        threading.Thread(target=interrupt).start()
        llm.generate([1], wl.SamplingParams(**ENDLESS))
    assert_cancelled(llm)
    assert llm.generate([1], wl.SamplingParams(max_tokens=1))[0].outputs[0].token_ids


def test_leaving_a_stream_cancels_it(wl, llm):
    for _ in llm.stream([1], wl.SamplingParams(**ENDLESS)):
        break
    assert_cancelled(llm)


def test_leaving_an_async_stream_or_task_cancels_it(wl, llm):
    async def leave():
        task = asyncio.create_task(llm.generate_async([1], wl.SamplingParams(**ENDLESS)))
        async for _ in llm.stream_async([1], wl.SamplingParams(**ENDLESS)):
            break
        task.cancel()
        await asyncio.to_thread(assert_cancelled, llm)

    asyncio.run(leave())


def test_a_timeout_or_a_shutdown_ends_replies(wl, llm):
    [output] = llm.generate([1], wl.SamplingParams(timeout=0.001, **ENDLESS))
    assert {reply.finish_reason for reply in output.outputs} == {"timeout"}
    stream = llm.stream([1], wl.SamplingParams(**ENDLESS))
    next(stream)
    llm.shutdown()
    assert [piece.finish_reason for piece in stream if piece.finish_reason] == ["abort"] * 8
    with pytest.raises(RuntimeError, match="shut down"):
        llm.generate([1])


def test_python_exits_quietly_in_mid_stream(site, tiny):
    script = f"""if True:
        from warploom import LLM, SamplingParams
        stream = LLM({str(tiny)!r}, random_weights=True).stream([1], SamplingParams(**{ENDLESS}))
        next(stream)
    """
    assert "Traceback" not in python(site, "-c", script).stderr


def test_pip_and_dev_pin_the_same_build_tools():
    def pins(*files):
        text = "".join((ROOT / file).read_text() for file in files)
        return set(re.findall(r"[\w-]+==[\d.]+", text))

    assert pins("pyproject.toml") <= pins("tools/requirements.txt", "tools/driver/cuda.py")
