"""`warploom batch`, on a tiny model with SmolLM2's tokenizer."""

import fcntl
import json
import os
import pty
import signal
import subprocess

import pytest
from harness.server import Server

pytestmark = pytest.mark.sanitize

BODIES = {
    "/v1/chat/completions": {"messages": [{"role": "user", "content": "Café"}], "max_tokens": 4},
    "/v1/completions": {"prompt": "Once", "max_tokens": 4, "n": 2},
    "/v1/responses": {"input": "Hi", "max_output_tokens": 4},
}
IMAGE = {"role": "user", "content": [{"type": "image_url", "image_url": {"url": "data:,"}}]}


def request(name, url="/v1/completions", **fields):
    body = BODIES.get(url, {}) | {"seed": 1} | fields
    line = {"custom_id": name, "method": "POST", "url": url, "body": body}
    return json.dumps(line, ensure_ascii=False)


class Batch:
    def __init__(self, warploom, model, folder):
        self.input = folder / "in.jsonl"
        self.output = folder / "out.jsonl"
        self._start = [warploom, "batch", model, "--random-weights", "--device", "cpu"]

    def write(self, lines):
        self.input.write_text("".join(f"{line}\n" for line in lines))

    def command(self, *flags):
        return [*self._start, self.input, "-o", self.output, *flags]

    def run(self, status=0):
        done = subprocess.run(self.command(), capture_output=True, text=True, timeout=300)
        assert done.returncode == status, done.stderr
        return done.stderr

    def results(self):
        return [json.loads(line) for line in self.output.read_bytes().splitlines()]


@pytest.fixture
def batch(warploom, tiny_chat, tmp_path):
    return Batch(warploom, tiny_chat, tmp_path)


def test_answers_as_the_server_does(batch, warploom, tiny_chat):
    lines = [request(url, url, model="gpt-4o-mini", stream=True) for url in BODIES]
    batch.input.write_bytes(("\ufeff\r\n" + "\r\n \t\r\n".join(lines)).encode())
    assert "3/3 requests, 0 failed" in batch.run()

    def reply(body):
        return body.get("choices") or body["output"][0]["content"], body["usage"]["total_tokens"]

    results = {result["custom_id"]: result for result in batch.results()}
    with Server(warploom, tiny_chat, "--random-weights", "--device", "cpu") as server:
        for url, body in BODIES.items():
            response = results[url]["response"]
            assert (response["status_code"], results[url]["error"]) == (200, None)
            assert reply(response["body"]) == reply(server.post(url, body | {"seed": 1}).json())


def test_bad_lines_are_numbered_and_only_they_run_again(batch):
    bad = {
        3: ('{"custom_id": "cut', "not valid JSON"),
        4: (request("good"), "that of line 1"),
        5: (request(None), "custom_id must be"),
        6: (request("url", "/v1/embeddings"), "/v1/chat/completions"),
        7: (request("hot", temperature=-1), "temperature"),
        8: (request("long", max_tokens=10**6), "max_tokens"),
        9: (request("image", "/v1/chat/completions", messages=[IMAGE]), "only text is served"),
    }
    batch.write([request("good"), "", *(line for line, _ in bad.values()), request(9)])
    assert "7 of the 9 requests failed" in batch.run(status=1)
    errors = {r["error"]["line"]: r["error"]["message"] for r in batch.results() if r["error"]}
    assert errors.keys() == bad.keys()
    for number, (_, cause) in bad.items():
        assert errors[number].startswith(f"line {number}: ")
        assert cause in errors[number]
    answers = [result for result in batch.results() if not result["error"]]
    assert {answer["custom_id"] for answer in answers} == {"good", 9}

    batch.write([request(9), request("hot"), request("good")])
    assert "already answers 2 of the 3" in batch.run()
    *kept, new = batch.results()
    assert (kept, new["custom_id"], new["error"]) == (answers, "hot", None)


@pytest.mark.parametrize("lost_bytes", [1, 50, None], ids=["its end", "half", "all but 5 bytes"])
def test_a_torn_last_line_is_made_again(batch, lost_bytes):
    batch.write([request("a"), request("b")])
    batch.run()
    before = batch.results()
    first, second = batch.output.read_bytes().splitlines(keepends=True)
    batch.output.write_bytes(first + (second[:-lost_bytes] if lost_bytes else second[:5]))
    batch.run()
    after = batch.results()
    assert (len(after), after[0], after[1]["id"]) == (2, before[0], before[1]["id"])
    assert (after[1] == before[1]) == (lost_bytes == 1)
    assert sorted(path.name for path in batch.output.parent.iterdir()) == ["in.jsonl", "out.jsonl"]


def test_shows_a_bar_and_resumes_after_a_kill(batch):
    lines = [request("short"), request("endless", max_tokens=8000, n=64, ignore_eos=True)]
    batch.write(lines)
    terminal, its_end = pty.openpty()
    with subprocess.Popen(batch.command(), stderr=its_end) as process:
        os.close(its_end)
        try:
            shown = b""
            while b"\r[############             ] 1/2 requests" not in shown:
                shown += os.read(terminal, 1024)
        finally:
            process.kill()
            os.close(terminal)
    assert process.returncode == -signal.SIGKILL
    [answer] = batch.results()

    batch.write([lines[0], request("endless")])
    batch.run()
    kept, new = batch.results()
    assert (kept, new["custom_id"]) == (answer, "endless")


def test_never_touches_another_file(batch):
    batch.write([request("a"), "oops"])
    batch.run(status=1)
    answer, failure = sorted(batch.output.read_text().splitlines(True), key=lambda t: "line 2" in t)
    batch.write([request("a", seed=2)])
    for text in ("My notes", '{"id": 1}\n', "[]\n", answer, failure, answer[:60], request("a")):
        batch.output.write_text(text)
        assert "not an earlier output of this input" in batch.run(status=1)
        assert batch.output.read_text() == text

    batch.output.write_text("")
    with batch.output.open() as held:
        fcntl.flock(held, fcntl.LOCK_EX)
        assert "another run is writing" in batch.run(status=1)

    batch.output.unlink()
    batch.output.symlink_to(batch.input)
    assert "is the input" in batch.run(status=1)
    assert batch.input.read_text() == request("a", seed=2) + "\n"


def test_an_unreadable_input_leaves_no_output(batch):
    assert "No such file" in batch.run(status=1)
    for data, cause in (
        (b"\n", "no requests"),
        (b"[\n{}\n]", "one request on each line"),
        (request("a").encode("utf-16"), "save it as UTF-8"),
    ):
        batch.input.write_bytes(data)
        assert cause in batch.run(status=1)
    assert not batch.output.exists()


def test_a_full_disk_ends_the_run_and_its_requests(batch):
    batch.write([request("short"), request("endless", max_tokens=8000, n=64, ignore_eos=True)])
    batch.output.symlink_to("/dev/full")
    assert "No space left" in batch.run(status=1)
