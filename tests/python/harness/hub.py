"""A stand-in for the Hub on the loopback interface."""

import hashlib
import os
import subprocess
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote

MODEL = "org/tiny"
COMMIT = "c0ffee" + "0" * 34
OLD_COMMIT = "01d" + "0" * 37
OLD_NAMES = [OLD_COMMIT, "v1.0", "refs/pr/7"]
ERROR_PAGE = b"<html>Request has expired</html>"


class Handler(BaseHTTPRequestHandler):
    def do_HEAD(self):
        hub = self.server
        repository, _, rest = self.path.partition("/resolve/")
        revision, _, name = map(unquote, rest.partition("/"))
        hub.requests.append((self.command, name))
        commit = OLD_COMMIT if revision in OLD_NAMES else COMMIT
        files = hub.files | (hub.old_files if revision in OLD_NAMES else {})
        body = files.get(name, b"")
        fault = hub.faults.get(name)
        if fault == "held" and self.command == "GET":
            hub.closing.wait()
        if fault == "silent":
            hub.closing.wait()
            return b""
        token = self.headers.get("Authorization")
        if repository != f"/{MODEL}" or token != hub.authorization:
            self.send_response(403 if token else 401)
        elif revision not in ("main", COMMIT, *OLD_NAMES):
            self.send_response(404)
            body = b""
        elif fault == "error-page" and self.command == "GET":
            self.send_response(403)
            body = ERROR_PAGE
        else:
            self.send_response(200 if name in files else 404)
            if name in files or not hub.is_mirror:
                self.send_header("X-Repo-Commit", commit)
            self.send_header("ETag", f'"{hashlib.sha1(body).hexdigest()}"')
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        return body[: len(body) // 2] if fault in ("cut", "stalled") else body

    def do_GET(self):
        self.wfile.write(self.do_HEAD())
        if self.server.faults.get(self.path.rpartition("/")[2]) == "stalled":
            self.server.closing.wait()

    def log_message(self, *args):
        pass


class Hub(ThreadingHTTPServer):
    def __init__(self, files, warploom, home):
        super().__init__(("127.0.0.1", 0), Handler)
        self.files = files
        self.old_files = {}  # Those that differ in OLD_COMMIT.
        self.warploom = warploom
        self.home = home
        self.endpoint = f"http://127.0.0.1:{self.server_port}"
        self.authorization = None
        self.is_mirror = False  # Its 404s name no commit.
        self.faults = {}  # By file name.
        self.closing = threading.Event()
        self.requests = []

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *error):
        self.closing.set()
        self.shutdown()
        self.server_close()

    def invocation(self, *flags, model=MODEL, **settings):
        env = {key: value for key, value in os.environ.items() if not key.startswith("HF_")}
        env |= {"HF_ENDPOINT": self.endpoint, "HF_HOME": str(self.home), **settings}
        command = [self.warploom, "run", model, "Hello", "--max-tokens=2", "--device=cpu", *flags]
        return {"args": command, "env": env, "text": True}

    def run(self, *flags, **settings):
        self.requests.clear()
        return subprocess.run(
            **self.invocation(*flags, **settings), capture_output=True, timeout=60
        )

    def start(self):
        return subprocess.Popen(
            **self.invocation(), stdout=subprocess.DEVNULL, stderr=subprocess.PIPE
        )

    def fetched(self):
        return sorted(name for method, name in self.requests if method == "GET")
