"""`warploom serve` as a child process, and what it holds of the machine."""

import asyncio
import contextlib
import json
import re
import signal
import socket
import subprocess
import tempfile
import time
from collections.abc import AsyncIterator, Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ..commands import MINUTE_S, DevError

_START_S = 5 * MINUTE_S
_SLOW_BYTES = 2048  # What a slow reader takes at a time.
_SLOW_PAUSE_S = 0.02


@dataclass(frozen=True)
class Call:
    path: str
    body: Any = None  # For JSON, or the bytes themselves. A GET has none.

    def encoded(self) -> "Call":
        if self.body is None or isinstance(self.body, bytes):
            return self
        return Call(self.path, json.dumps(self.body).encode())

    def as_http(self) -> bytes:
        method = "GET" if self.body is None else "POST"
        body: bytes = self.encoded().body or b""
        head = f"{method} {self.path} HTTP/1.1\r\nHost: localhost\r\nConnection: close\r\n"
        return f"{head}Content-Length: {len(body)}\r\n\r\n".encode() + body


@dataclass
class Answer:
    status: int
    body: bytes = b""
    times: list[float] = field(default_factory=list)  # When each chunk of a stream came.

    def documents(self) -> list[Any]:
        """The JSON of the body, or of each event."""
        if not self.times:
            return [json.loads(self.body)]
        events = re.findall(rb"^data: (.*)$", self.body, re.MULTILINE)
        return [json.loads(event) for event in events if event != b"[DONE]"]


async def _read_answer(reader: asyncio.StreamReader, slowly: bool) -> Answer:
    head = await reader.readuntil(b"\r\n\r\n")
    answer = Answer(int(head.split()[1]))
    if length := re.search(rb"Content-Length: (\d+)", head):
        while left := int(length[1]) - len(answer.body):
            await asyncio.sleep(_SLOW_PAUSE_S * slowly)
            answer.body += await reader.readexactly(min(left, _SLOW_BYTES) if slowly else left)
        return answer
    body = bytearray()
    while size := int(await reader.readuntil(b"\r\n"), 16):
        if slowly and (len(body) + size) // _SLOW_BYTES > len(body) // _SLOW_BYTES:
            await asyncio.sleep(_SLOW_PAUSE_S)
        body += (await reader.readexactly(size + 2))[:-2]
        answer.times.append(time.monotonic())
    answer.body = bytes(body)
    return answer


def bytes_of(pid: int, name: str) -> int:
    """A size from a process's status, such as VmRSS. One that has ended has none, and gives 0."""
    found = re.search(rf"^{name}:\s+(\d+)", Path(f"/proc/{pid}/status").read_text(), re.MULTILINE)
    return 1024 * int(found[1]) if found else 0


@dataclass
class Server:
    process: asyncio.subprocess.Process
    port: int

    async def ask(self, call: Call, *, slowly: bool = False) -> Answer:
        """Raises OSError or EOFError if the answer breaks off. Cancelling it disconnects."""
        with socket.socket() as raw:
            raw.setblocking(False)
            if slowly:  # So that the server, and not the system, holds what is unread.
                raw.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, _SLOW_BYTES)
                # The server's buffer is sized by the segments, which are huge on loopback.
                raw.setsockopt(socket.IPPROTO_TCP, socket.TCP_MAXSEG, _SLOW_BYTES // 4)
            await asyncio.get_running_loop().sock_connect(raw, ("127.0.0.1", self.port))
            limit = _SLOW_BYTES if slowly else 1 << 16
            reader, writer = await asyncio.open_connection(sock=raw.dup(), limit=limit)
        try:
            writer.write(call.as_http())
            return await _read_answer(reader, slowly)
        finally:
            writer.transport.abort()  # Which also keeps ports from piling up in TIME_WAIT.

    async def must(self, path: str, body: Any = None) -> Answer:
        answer = await self.ask(Call(path, body))
        if answer.status != 200:
            raise DevError(f"{path} gave {answer.status}: {answer.body[:300]!r}")
        return answer

    async def metrics(self) -> dict[str, float]:
        """vLLM's, without their prefix. Of several with one name, the last."""
        text = (await self.must("/metrics")).body.decode()
        found = re.findall(r"^vllm:(\w+)\{.*\} (\S+)$", text, re.MULTILINE)
        return {name: float(value) for name, value in found}

    def count(self, folder: str) -> int:
        """Of descriptors in "fd", or of threads in "task"."""
        return len(list(Path(f"/proc/{self.process.pid}", folder).iterdir()))

    def bytes_of(self, name: str) -> int:
        return bytes_of(self.process.pid, name)


async def _until(condition: Callable[[], object], seconds: float) -> None:
    deadline = time.monotonic() + seconds
    while not condition() and time.monotonic() < deadline:
        await asyncio.sleep(0.02)


@contextlib.asynccontextmanager
async def serve(program: Path, model: Path, flags: Sequence[str]) -> AsyncIterator[Server]:
    """A server that does not end with status 0, as after a sanitizer's report, is an error."""
    with tempfile.TemporaryDirectory(prefix="warploom-") as scratch:
        log = Path(scratch, "log")
        with log.open("wb") as stderr:
            arguments = ["serve", str(model), "--port=0", "--served-model-name=base", *flags]
            process = await asyncio.create_subprocess_exec(
                program, *arguments, stdin=subprocess.DEVNULL, stderr=stderr
            )

        def ports() -> list[str]:
            return re.findall(r"listening on \S+:(\d+)", log.read_text())

        try:
            await _until(lambda: ports() or process.returncode is not None, _START_S)
            if ports():
                yield Server(process, int(ports()[0]))
        finally:
            if process.returncode is None:
                process.send_signal(signal.SIGINT)
                await _until(lambda: process.returncode is not None, MINUTE_S)
            if process.returncode is None:
                process.kill()
            if await process.wait() != 0 or not ports():
                lines = log.read_text(errors="replace").splitlines()
                news = "\n".join([line for line in lines if " info: " not in line][:200])
                raise DevError(f"the server ended with status {process.returncode}:\n{news}")
