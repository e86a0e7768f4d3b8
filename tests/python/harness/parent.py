"""`--exit-with-parent`, under any program that starts the server and waits for it."""

import contextlib
import time

import httpx

from .server import Server, wait_until


def check_exit_with_parent(parent):
    """`parent` stands for the program. It is killed, so it cannot tell the server anything."""
    with Server(parent, None, "--exit-with-parent", "--enable-admin") as server:
        server.expects_failure = True
        time.sleep(0.5)
        assert server.get("/healthz").status_code == 200
        server.process.kill()
        try:
            wait_until(lambda: server.log_has_ended)
        finally:
            with contextlib.suppress(httpx.TransportError):  # Leaves no orphan after a failure.
                server.request("DELETE", "/processmanager/destroy")
    assert "stopping" in server.log
