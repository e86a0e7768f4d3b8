"""`warploom serve` as a child process."""

import os
import re
import signal
import subprocess
import threading
import time
import uuid

import httpx

from .ranks import processes_of

LISTENING = re.compile(r"listening on (http://\S+:\d+)")
TIMEOUT_S = 300


class StartError(Exception):
    """The program did not come to listen. The message holds what it printed."""


def wait_until(condition):
    """Returns the condition's first true value."""
    deadline = time.monotonic() + 60
    while not (value := condition()):
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.01)
    return value


class Server:
    """Serves `model`, or none, on a free port for the length of a `with` block."""

    def __init__(self, warploom, model, *flags, env=None, launcher=()):
        parts = (*launcher, warploom, "serve", model, "--port", 0, *flags)
        self._command = [str(part) for part in parts if part is not None]
        ambient = ("MODEL_ID", "VLLM_API_KEY", "WARPLOOM_API_KEY")
        self._env = os.environ | dict.fromkeys(ambient, "") | (env or {})
        self._env["WARPLOOM_TEST"] = self._marker = uuid.uuid4().hex
        self._lines = []
        self._settled = threading.Event()
        self._is_launched = bool(launcher)
        self.url = None
        self.expects_failure = False

    def __enter__(self):
        self.process = subprocess.Popen(
            self._command,
            env=self._env,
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
        elif (
            not self.expects_failure
        ):  # A crash or a sanitizer's report at shutdown must fail the test.
            assert self.process.returncode == 0, f"exit {self.process.returncode}: {self.log}"

    @property
    def log(self):
        """What the program has written to stderr so far."""
        return "".join(self._lines)

    @property
    def log_has_ended(self):
        """Whether every process that could write to it has ended."""
        return not self._reader.is_alive()

    def ranks(self):
        """Under mpirun, the id of each process that is alive."""
        return processes_of(self._marker)

    def request(self, method, path, **options):
        return self._client.request(method, path, **options)

    def get(self, path, **options):
        return self.request("GET", path, **options)

    def post(self, path, json, **options):
        return self.request("POST", path, json=json, **options)

    def metrics(self):
        """Values by 'name' or 'name{label="x"}', without the labels of the model and engine."""
        from prometheus_client.parser import text_string_to_metric_families

        values = {}
        for family in text_string_to_metric_families(self.get("/metrics").text):
            for sample in family.samples:
                own = (key for key in sample.labels if key not in ("engine", "model_name"))
                labels = ",".join(f'{key}="{sample.labels[key]}"' for key in own)
                values[sample.name + (labels and f"{{{labels}}}")] = sample.value
        return values

    def metric(self, name):
        """One value, without prometheus_client, which the GPU's machine need not have."""
        return float(re.search(rf"^{name}\S* (\S+)$", self.get("/metrics").text, re.M)[1])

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
        if self._is_launched:  # mpirun would kill the ranks, where the first ends them in order.
            if self.url and (pid := self.ranks().get(0)):
                os.kill(pid, signal.SIGINT)
        else:
            self.process.send_signal(signal.SIGINT)
        try:
            self.process.wait(timeout=30)
        except subprocess.TimeoutExpired:
            self.process.kill()
            self.process.wait()
        self._reader.join()
