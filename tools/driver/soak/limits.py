"""Input past each stated limit must be refused within a second, and with little memory."""

import resource
import time

from .. import tiny_model
from ..commands import DevError, say
from .server import Call, serve
from .settings import Settings

_SECONDS = 1
_SPARE_BYTES = 512 << 20  # What the server may allocate beyond what it has at rest.
_MIB = 1 << 20


def _completion(**fields: object) -> Call:
    return Call("/v1/completions", {"prompt": "Hi", "max_tokens": 1} | fields)


def _chat(**fields: object) -> Call:
    return Call("/v1/chat/completions", {"messages": [{"role": "user", "content": "Hi"}]} | fields)


def _raw(body: bytes) -> Call:
    return Call("/v1/completions", body)


def _cases() -> dict[str, tuple[Call, str]]:
    """With a word of each refusal. Most are as far past their limit as a body has room for."""
    text = "word " * (6 * _MIB)
    dense = "a1" * (_MIB - 1)  # Within the limit on bytes, and a token for each.
    items = 490_000  # Within JSON's own limit.
    doubling = "".join(f"T{level}: T{level + 1} T{level + 1}\n" for level in range(60))
    tool = {"type": "function", "function": {"name": "f", "description": text}}
    cases = {
        "body": (_raw(b" " * (64 * _MIB)), "body is longer"),
        "headers": (Call("/health?" + "a" * _MIB), "headers"),
        "JSON's depth": (_raw(b'{"prompt":' + b"[" * (30 * _MIB)), "levels"),
        "JSON's values": (_raw(b'{"prompt":[' + b"1," * (15 * _MIB) + b"1]}"), "values"),
        "JSON's keys": (_completion(logit_bias=dict.fromkeys(map(str, range(_MIB)), 1)), "keys"),
        "prompt's ids": (_completion(prompt=[1] * (3 * _MIB)), "context"),
        "prompts": (_completion(prompt=["a"] * items), "2048"),
        "samples": (_completion(n=1 << 30), "2048"),
        "max_tokens": (_completion(max_tokens=1 << 30), "max_tokens"),
        "logprobs": (_completion(n=2048, max_tokens=500, logprobs=20), "logprobs"),
        "stop strings": (_completion(stop=["abc"] * items), "stop"),
        "stop string's length": (_completion(stop=text), "stop"),
        "bad_words": (_completion(bad_words=["word"] * items), "bad_words"),
        "cache_salt": (_completion(cache_salt=text), "cache_salt"),
        "regex": (_completion(guided_regex=text), "guided_regex"),
        "choices": (_completion(guided_choice=["choice"] * items), "guided_choice"),
        "schema": (_completion(guided_json={"enum": list(range(3 * _MIB))}), "guided_json"),
        "grammar that doubles": (
            _completion(guided_grammar=f'start: T0\n{doubling}T60: "a"'),
            "guided_grammar",
        ),
        "chat's messages": (
            _chat(messages=[{"role": "user", "content": "Hi"}] * 90_000),
            "context",
        ),
        "tool's description": (_chat(tools=[tool]), "too many"),
    }
    for unit, given in ("bytes", text), ("tokens", dense):
        messages = [{"role": "user", "content": given}]
        calls = {
            "prompt's": _completion(prompt=given),
            "chat's": _chat(messages=messages),
            "Anthropic's": Call("/v1/messages", {"max_tokens": 1, "messages": messages}),
            "Responses'": Call("/v1/responses", {"input": given}),
            "TGI's": Call("/generate", {"inputs": given}),
            "/tokenize's": Call("/tokenize", {"prompt": given}),
        }
        cases |= {f"{name} {unit}": (call, "too many") for name, call in calls.items()}
    return cases


async def run(settings: Settings) -> None:
    model = tiny_model.write(settings.scratch / "model", tiny_model.Shape(context=131_072))
    faults = []
    async with serve(settings.program, model, settings.flags) as server:
        await server.must("/v1/completions", _completion().body)
        cap = server.bytes_of("VmData") + _SPARE_BYTES
        resource.prlimit(server.process.pid, resource.RLIMIT_DATA, (cap, cap))
        for name, (call, word) in _cases().items():
            encoded = call.encoded()
            start = time.monotonic()
            answer = await server.ask(encoded)
            seconds = time.monotonic() - start
            say(f"{name}: {answer.status} after {seconds:.3f} s")
            if word.encode() not in answer.body:
                raise DevError(f"{name} was not refused for its limit: {answer.body[:300]!r}")
            if not 400 <= answer.status < 500 or seconds > _SECONDS:
                faults.append(name)
        await server.must("/v1/completions", _completion().body)
        say(f"resident memory reached {server.bytes_of('VmHWM') / 1e6:.0f} MB")
    if faults:
        raise DevError(f"not refused within {_SECONDS} s: {', '.join(faults)}")
