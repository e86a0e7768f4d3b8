"""The Windows bundle under Wine, from a folder with spaces and non-Latin letters."""

import fcntl
import json
import os
import pty
import re
import select
import shutil
import signal
import struct
import subprocess
import termios
import time
from pathlib import Path
from urllib.parse import urlsplit

import pytest
from harness.hub import MODEL, Hub
from harness.parent import check_exit_with_parent
from harness.server import Server, StartError, wait_until
from harness.wire import ENDLESS, SHORT, connect, receive, request

from tools.driver.paths import ROOT

GREEDY = ["--temperature=0", "--max-tokens=16"]
PROMPT = "Привет, 世界 🦙 *"


def on_drive(path):
    return "Z:" + str(path).replace("/", "\\")


def output(*command, **options):
    return subprocess.check_output(command, timeout=600, **options)


def nitro_session(program, folder):
    """Returns the streamed reply's tokens, each with its logprob and those of its rivals."""
    flags = ["--enable-admin", "--device", "cpu", "--dtype", "float32"]
    with Server(program, None, *flags) as server:
        assert server.get("/healthz").text == "Nitro is alive!!!"
        body = {"engine_path": folder, "ctx_len": 512}
        loaded = server.post("/inferences/tensorrtllm/loadmodel", body)
        assert loaded.json() == {"message": "Model loaded successfully"}
        question = {"role": "user", "content": "What is the capital of France? Describe it. Merci!"}
        chat = {"messages": [question], "max_tokens": 64, "logprobs": True, "top_logprobs": 5}
        *events, done = server.post("/v1/chat/completions", chat).text.split("\n\n")[:-1]
        assert done == "data: [DONE]"
        assert server.request("DELETE", "/processmanager/destroy").status_code == 200
        assert server.process.wait(30) == 0
    choices = [json.loads(event.removeprefix("data: "))["choices"][0] for event in events]
    return [token for choice in choices for token in (choice["logprobs"] or {}).get("content", [])]


def test_serves_smollm_through_nitros_sequence_as_linux_does(windows, linux, smollm, report):
    folder = shutil.copytree(smollm, windows.root.parent / "модель 模型")
    ours = nitro_session(windows.program, on_drive(folder))
    theirs = nitro_session(linux.program, str(folder))
    assert [token["token"] for token in ours] == [token["token"] for token in theirs]
    assert "Paris" in "".join(token["token"] for token in ours)
    errors = [
        abs(one["logprob"] - other["logprob"])
        for here, there in zip(ours, theirs, strict=True)
        for one, other in zip(here["top_logprobs"], there["top_logprobs"], strict=True)
    ]
    report(tokens=len(ours), max_error=max(errors))
    assert max(errors) <= 1e-3


def test_arguments_and_pipes_are_utf8(windows, linux, letters):
    expected = output(linux.program, "run", letters, PROMPT, *GREEDY)
    command = [windows.program, "run", on_drive(letters), *GREEDY]
    assert output(*command, PROMPT) == expected
    assert output(*command, input=f"{PROMPT}\r\n".encode()) == expected


@pytest.mark.parametrize("isa", ["plain", "avx2", "avx512", "avx512_bf16", "amx"])
@pytest.mark.parametrize("flag", ["--dtype=float32", "--dtype=bfloat16", "--quantization=int8"])
def test_every_instruction_set_answers_as_on_linux(windows, linux, letters, isa, flag):
    """Windows aligns its stack less, and passes vectors otherwise."""
    env = os.environ | {"WARPLOOM_CPU_ISA": isa}
    expected = output(linux.program, "run", letters, PROMPT, *GREEDY, flag, env=env)
    reply = output(windows.program, "run", on_drive(letters), PROMPT, *GREEDY, flag, env=env)
    assert reply == expected


def test_the_environment_is_utf8(windows):
    with Server(windows.program, None, env={"WARPLOOM_API_KEY": "ключ"}) as server:
        key = {"Authorization": "Bearer ключ".encode()}
        assert server.get("/v1/models", headers=key).status_code == 200
        assert server.get("/v1/models").status_code == 401


class Console:
    """The program in a terminal, for which Wine makes a Windows console."""

    def __init__(self, *command):
        self._terminal, side = pty.openpty()
        tty_size = struct.pack("4H", 50, 250, 0, 0)  # So wide that no line wraps.
        fcntl.ioctl(side, termios.TIOCSWINSZ, tty_size)
        self.process = subprocess.Popen(
            ["setsid", "--ctty", *map(str, command)], stdin=side, stdout=side, stderr=side
        )
        os.close(side)
        self._received, self._seen = b"", 0

    def __enter__(self):
        return self

    def __exit__(self, *error):
        self.process.kill()
        self.process.wait()
        os.close(self._terminal)

    def type(self, text):
        time.sleep(0.5)  # Until the program reads.
        os.write(self._terminal, text.encode())

    def expect(self, text):
        """Reads until it is shown, after the text that was last expected."""
        while (found := self._shown().find(text, self._seen)) < 0:
            assert select.select([self._terminal], [], [], 60)[0], self._shown()
            try:
                self._received += os.read(self._terminal, 4096)
            except OSError:
                pytest.fail(f"the program ended after {self._shown()!r}")
        self._seen = found + len(text)

    def _shown(self):
        """Wine draws a last space by moving the cursor."""
        drawn = self._received.decode(errors="replace").replace("\x1b[1C", " ")
        return re.sub(r"\x1b\[[?0-9;]*[A-Za-z]", "", drawn)


def test_a_chat_in_the_console_takes_and_shows_unicode(windows, linux, smollm):
    prompt = "Привет, как дела?"
    expected = output(linux.program, "run", smollm, prompt, *GREEDY, text=True).strip()
    assert not expected.isascii()
    folder = shutil.copytree(smollm, windows.root.parent / "chat")
    with Console(windows.program, "run", on_drive(folder), *GREEDY) as console:
        console.expect("leaves.")
        console.type(f"{prompt}\r")
        console.expect(prompt)  # The echo.
        console.expect(expected)
        console.expect("tokens/s")
        console.type("\x04")
        assert console.process.wait(60) == 0


@pytest.mark.parametrize(
    "arguments", [["run", "нет/такой/папки", "Hi"], ["run", "a", "b", "нет/такой/папки"]]
)
def test_errors_in_the_console_show_unicode(windows, arguments):
    with Console(windows.program, *arguments) as console:
        console.expect("нет/такой/папки")


def test_ctrl_c_stops_a_reply_and_the_chat_goes_on(windows, tiny_chat):
    with Console(windows.program, "run", on_drive(tiny_chat), "--random-weights") as console:
        console.expect("leaves.")
        for _ in range(2):
            console.type("Hi\r")
            console.type("\x03")
            console.expect("tokens/s]")
        console.type("\x04")
        assert console.process.wait(60) == 0


def test_ctrl_c_stops_the_server_at_once(windows):
    with Console(windows.program, "serve", "--port=0") as console:
        console.expect("listening")
        console.type("\x03")
        console.expect("requests have 0 s")
        assert console.process.wait(60) == 0


def test_ctrl_break_lets_requests_finish(windows, tmp_path):
    source, sender = Path(__file__).with_name("ctrl_break.c"), tmp_path / "ctrl_break.exe"
    output("x86_64-w64-mingw32-gcc", source, "-o", sender)
    shell = ["env", "-C", windows.root / "bin", *windows.launcher]
    with Console(*shell, sender, "warploom.exe serve --port=0") as console:
        console.expect("listening")
        console.type("\r")
        console.expect("requests have 25 s")
        assert console.process.wait(60) == 0


def test_an_interrupted_request_is_told_so(windows, tiny):
    with Server(windows.program, on_drive(tiny), "--random-weights") as server:
        server.complete(**SHORT)
        with connect(server) as connection:
            connection.sendall(request(ENDLESS))
            wait_until(lambda: server.metrics()["vllm:num_requests_running"])
            server.process.send_signal(signal.SIGINT)  # Wine makes it a Ctrl-C.
            assert receive(connection)[0] == 503
        assert server.process.wait(60) == 0


def test_exits_with_its_parent(windows):
    shell = ["env", "-C", str(windows.root / "bin"), *windows.launcher, "cmd", "/c"]
    check_exit_with_parent(windows.under(*shell, program="warploom.exe"))


def test_a_port_in_use_is_refused(windows):
    with Server(windows.program, None) as server:
        command = [windows.program, "serve", f"--port={urlsplit(server.url).port}"]
        second = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert (second.returncode, "cannot listen" in second.stderr) == (1, True)


@pytest.mark.parametrize(
    ("flags", "env", "cause"),
    [
        (["--role=prefill"], {}, "UCX, which exists only on Linux"),
        (["--device=cuda"], {}, r"no NVIDIA driver here \(nvcuda.dll"),
        (
            ["--pipeline-parallel-size=1", "--data-parallel-size=2"],
            {"OMPI_COMM_WORLD_SIZE": "2", "OMPI_COMM_WORLD_RANK": "0"},
            "Open MPI here; it exists only on Linux",
        ),
    ],
)
def test_names_what_windows_lacks(windows, tiny, flags, env, cause):
    server = Server(windows.program, on_drive(tiny), "--random-weights", *flags, env=env)
    with pytest.raises(StartError, match=f"(?s)exit status 1: .*{cause}"), server:
        pass


def test_downloads_into_the_users_profile(windows, linux, letters, tmp_path):
    profile = tmp_path / "Пётр Иванов"
    script = tmp_path / "run.bat"  # Wine sets USERPROFILE itself, and takes no HOME from outside.
    script.write_text('@set "USERPROFILE=%PROFILE%"\r\n@"%PROGRAM%" %*\r\n')
    command = [*windows.launcher, "cmd", "/c", on_drive(script), "run", MODEL, "Hello", *GREEDY]
    env = {
        name: value for name, value in os.environ.items() if not name.startswith(("XDG_", "HF_"))
    }
    env |= {"PROFILE": on_drive(profile), "PROGRAM": on_drive(windows.root / "bin/warploom.exe")}
    expected = output(linux.program, "run", letters, "Hello", *GREEDY)
    with Hub({file.name: file.read_bytes() for file in letters.iterdir()}, None, None) as hub:
        env["HF_ENDPOINT"] = hub.endpoint
        assert output(*command, env=env) == expected
        assert list(profile.glob(".cache/huggingface/hub/models--*/snapshots/*/model.safetensors"))
        hub.requests.clear()
        assert output(*command, env=env) == expected
        assert hub.requests == []


def test_a_batch_resumes_after_a_torn_line(windows, letters, tmp_path):
    requests, results = tmp_path / "вход.jsonl", tmp_path / "выход.jsonl"
    body = {"prompt": PROMPT, "max_tokens": 4}
    lines = [{"custom_id": name, "url": "/v1/completions", "body": body} for name in "ab"]
    requests.write_text("".join(json.dumps(line) + "\r\n" for line in lines))
    command = [windows.program, "batch", *map(on_drive, [letters, requests]), "-o", results.name]
    output(*command, cwd=tmp_path)
    first, second, end = results.read_bytes().split(b"\n")
    assert (first[-1:], end) == (b"}", b"")
    results.write_bytes(first + b"\n" + second[:50])
    output(*command, cwd=tmp_path)
    again = results.read_bytes().splitlines()
    assert again[0] == first
    assert sorted(json.loads(line)["custom_id"] for line in again) == ["a", "b"]
    assert sorted(tmp_path.iterdir()) == [requests, results]


def test_quantizes_into_a_unicode_folder(windows, linux, letters, tmp_path):
    flags = ["--quantization=int8", "-o"]
    output(windows.program, "quantize", on_drive(letters), *flags, on_drive(tmp_path / "малая"))
    output(linux.program, "quantize", letters, *flags, tmp_path / "linux")
    ours, theirs = (
        {file.name: file.read_bytes() for file in (tmp_path / name).iterdir()}
        for name in ("малая", "linux")
    )
    assert ours == theirs


def test_a_c_program_uses_the_dll(windows, linux, letters, tmp_path):
    """With the program's manifest, the example's arguments are UTF-8 too."""
    manifest, example = tmp_path / "manifest.o", tmp_path / "generate.exe"
    output("x86_64-w64-mingw32-windres", "windows.rc", manifest, cwd=ROOT / "src/cli")
    sdk = [f"-I{windows.root}/include", windows.root / "lib/warploom.lib"]
    output("x86_64-w64-mingw32-gcc", ROOT / "examples/c/generate.c", manifest, *sdk, "-o", example)
    shutil.copy(windows.root / "bin/warploom.dll", tmp_path)
    reply = output(*windows.launcher, example, on_drive(letters), PROMPT).splitlines()[0]
    assert reply == output(linux.program, "run", letters, PROMPT, *GREEDY).strip()
