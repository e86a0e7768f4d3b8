"""`warploom serve` as a child process."""

import re
import subprocess
import threading

import httpx

LISTENING = re.compile(r"listening on (http://\S+:\d+)")
TIMEOUT_S = 300


class StartError(Exception):
    """The program did not come to listen. The message holds what it printed."""


class Server:
    """Serves `model` on a free port for the length of a `with` block."""

    def __init__(self, warploom, model, *flags):
        self._command = [str(part) for part in (warploom, "serve", model, "--port", 0, *flags)]
        self._lines = []
        self._settled = threading.Event()
        self.url = None

    def __enter__(self):
        self.process = subprocess.Popen(
            self._command,
            stdin=subprocess.DEVNULL,
            stderr=subprocess.PIPE,
            encoding="utf-8",
            errors="replace",
        )
        self._reader = threading.Thread(target=self._read_log, daemon=True)
        self._reader.start()
        try:
            self._settled.wait(TIMEOUT_S)
        finally:
            if self.url is None:
                self._stop()
        if self.url is None:
            raise StartError(f"exit status {self.process.returncode}: {self.log}")
        self._client = httpx.Client(base_url=self.url, timeout=TIMEOUT_S, trust_env=False)
        return self

    def __exit__(self, error_type, error, traceback):
        self._client.close()
        self._stop()
        if error_type is not None:
            print(self.log)
        else:  # A crash or a sanitizer's report at shutdown must fail the test.
            assert self.process.returncode == 0, f"exit {self.process.returncode}: {self.log}"

    @property
    def log(self):
        """What the program has written to stderr so far."""
        return "".join(self._lines)

    def post(self, path, json):
        return self._client.post(path, json=json)

    def complete(self, **body):
        response = self.post("/v1/completions", body)
        assert response.status_code == 200, response.text
        return response.json()

    def _read_log(self):
        with self.process.stderr as stream:
            for line in stream:
                self._lines.append(line)
                if self.url is None and (match := LISTENING.search(line)):
                    self.url = match[1]
                    self._settled.set()
        self._settled.set()

    def _stop(self):
        self.process.terminate()
        try:
            self.process.wait(timeout=30)
        except subprocess.TimeoutExpired:
            self.process.kill()
            self.process.wait()
        self._reader.join()
