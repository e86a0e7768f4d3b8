"""vllm-router, as it comes from PyPI, in front of prefill and decode servers."""

import contextlib
import os
import socket
import subprocess
import sys

import httpx

from .server import TIMEOUT_S, wait_until


def _free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


@contextlib.contextmanager
def router(prefills, decodes):
    """Yields a client of the router, which takes the decode servers in turn."""
    port = _free_port()
    flags = ["--host", "127.0.0.1", "--port", port, "--policy", "round_robin"]
    flags += ["--prometheus-host", "127.0.0.1", "--prometheus-port", _free_port()]
    flags += ["--vllm-pd-disaggregation", "--worker-startup-check-interval", 1]
    for flag, servers in ("--prefill", prefills), ("--decode", decodes):
        flags += [word for server in servers for word in (flag, server.url)]
    command = [sys.executable, "-m", "vllm_router.launch_router", *map(str, flags)]
    url = f"http://127.0.0.1:{port}"
    with (
        subprocess.Popen(command, env=os.environ | {"NO_PROXY": "*"}) as process,
        httpx.Client(base_url=url, timeout=TIMEOUT_S, trust_env=False) as client,
    ):

        def is_up():
            assert process.poll() is None, "the router has ended"
            with contextlib.suppress(httpx.ConnectError):
                return client.get("/health").is_success

        try:
            wait_until(is_up)
            yield client
        finally:
            process.kill()
