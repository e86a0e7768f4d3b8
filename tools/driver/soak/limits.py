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


def _cases() -> dict[str, Call]:
    """Most are as far past their limit as a body has room for."""
    text = "word " * (6 * _MIB)
    doubling = "".join(f"T{level}: T{level + 1} T{level + 1}\n" for level in range(60))
    message = {"role": "user", "content": text}
    return {
        "body": _raw(b" " * (64 * _MIB)),
        "headers": Call("/health?" + "a" * _MIB),
        "JSON's depth": _raw(b'{"prompt":' + b"[" * (30 * _MIB)),
        "JSON's values": _raw(b'{"prompt":[' + b"1," * (15 * _MIB) + b"1]}"),
        "JSON's keys": _completion(logit_bias=dict.fromkeys(map(str, range(_MIB)), 1)),
        "prompt's text": _completion(prompt=text),
        "prompt's tokens": _completion(prompt=[1] * (3 * _MIB)),
        "prompts": _completion(prompt=["a"] * (3 * _MIB)),
        "samples": _completion(n=1 << 30),
        "max_tokens": _completion(max_tokens=1 << 30),
        "logprobs": _completion(n=2048, max_tokens=500, logprobs=20),
        "stop strings": _completion(stop=["abc"] * (3 * _MIB)),
        "stop string's length": _completion(stop=text),
        "bad_words": _completion(bad_words=["word"] * (3 * _MIB)),
        "cache_salt": _completion(cache_salt=text),
        "regex": _completion(guided_regex=text),
        "choices": _completion(guided_choice=["choice"] * (3 * _MIB)),
        "schema": _completion(guided_json={"enum": list(range(3 * _MIB))}),
        "grammar that doubles": _completion(guided_grammar=f'start: T0\n{doubling}T60: "a"'),
        "chat's text": _chat(messages=[message]),
        "chat's messages": _chat(messages=[{"role": "user", "content": "Hi"}] * 90_000),
        "tool's description": _chat(
            tools=[{"type": "function", "function": {"name": "f", "description": text}}]
        ),
        "Anthropic's text": Call("/v1/messages", {"max_tokens": 1, "messages": [message]}),
        "Responses' text": Call("/v1/responses", {"input": text}),
        "TGI's text": Call("/generate", {"inputs": text}),
        "text to tokenize": Call("/tokenize", {"prompt": text}),
    }


async def run(settings: Settings) -> None:
    model = tiny_model.write(settings.scratch / "model")
    faults = []
    async with serve(settings.program, model, settings.flags) as server:
        await server.must("/v1/completions", _completion().body)
        cap = server.bytes_of("VmData") + _SPARE_BYTES
        resource.prlimit(server.process.pid, resource.RLIMIT_DATA, (cap, cap))
        for name, call in _cases().items():
            encoded = call.encoded()
            start = time.monotonic()
            status = (await server.ask(encoded)).status
            seconds = time.monotonic() - start
            say(f"{name}: {status} after {seconds:.3f} s")
            if not 400 <= status < 500 or seconds > _SECONDS:
                faults.append(name)
        await server.must("/v1/completions", _completion().body)
        say(f"resident memory reached {server.bytes_of('VmHWM') / 1e6:.0f} MB")
    if faults:
        raise DevError(f"not refused within {_SECONDS} s: {', '.join(faults)}")
