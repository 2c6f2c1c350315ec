"""What stands between a view and its exporter: a terminal, a proxy, or a scripted exporter."""

import contextlib
import copy
import http.server
import json
import mimetypes
import os
import select
import shlex
import socket
import subprocess
import tempfile
import threading
import time
import urllib.error

from tests.support.exporter import GPUVITALS, fetch, isolated_env
from tests.support.tools import require_tool
from tests.support.waiting import eventually

HOSTILE = "<img src=x onerror=alert(1)>[red]\x1b]2;owned\x07\x1b[2J"


class Terminal:
    """`gpuvitals top` in a tmux of its own. When top ends, the terminal's modes are printed."""

    def __init__(self, *args, env=None):
        self._folder = tempfile.TemporaryDirectory(prefix="gpuvitals-tmux-")
        self._tmux = [require_tool("tmux"), "-u", "-f", os.devnull, "-S", f"{self._folder.name}/s"]
        self._env = {key: value for key, value in os.environ.items() if key != "NO_COLOR"}
        self._env |= {"LC_ALL": "C.UTF-8", **isolated_env(self._folder.name), **(env or {})}
        self._command = f"{shlex.join([*GPUVITALS, 'top', *args])}; echo status $?; stty -a; cat"

    def __enter__(self):
        self.tmux("new-session", "-d", "-x", "80", "-y", "24", "sh", "-c", self._command)
        return self

    def __exit__(self, *_):
        self.tmux("kill-server")
        self._folder.cleanup()

    def tmux(self, *words):
        command = [*self._tmux, *map(str, words)]
        return subprocess.check_output(command, env=self._env, encoding="utf-8", timeout=60)

    def showing(self, *texts, styled=False):
        """The screen, once it holds all these texts."""

        def look():
            screen = self.tmux("capture-pane", "-p", *["-e"] * styled)
            assert all(text in screen for text in texts), screen
            return screen

        return eventually(look)


class _Server(http.server.ThreadingHTTPServer):
    def __init__(self, answer):
        class Handler(http.server.BaseHTTPRequestHandler):
            def do_GET(self):
                with contextlib.suppress(OSError):
                    answer(self)

            def log_message(self, *_):
                pass

        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()


class Proxy(_Server):
    """Serves an exporter under /gpu/ only, WebSocket included, while `up` is true."""

    def __init__(self, exporter):
        self.exporter, self.up = exporter, True
        super().__init__(self._forward)

    def _forward(self, request):
        if not self.up or not request.path.startswith("/gpu/"):
            request.send_error(502)
            return
        headers = {"Connection": "close"} if "Upgrade" not in request.headers else {}
        lines = [f"GET {request.path.removeprefix('/gpu')} HTTP/1.1"]
        lines += [f"{name}: {value}" for name, value in (dict(request.headers) | headers).items()]
        with socket.create_connection(("127.0.0.1", self.exporter.port)) as upstream:
            upstream.sendall("\r\n".join([*lines, "", ""]).encode())
            other = {upstream: request.connection, request.connection: upstream}
            while self.up:
                for source in select.select(list(other), [], [], 0.05)[0]:
                    if not (data := source.recv(65536)):
                        return
                    other[source].sendall(data)


class Scripted(_Server):
    """Answers /json with a snapshot that the test may edit, and has no WebSocket."""

    def __init__(self, exporter, snapshot):
        self.exporter, self.snapshot, self.sampling = exporter, copy.deepcopy(snapshot), True
        super().__init__(self._answer)

    def _answer(self, request):
        if self.sampling:
            self.snapshot["last_update_ms"] = int(time.time() * 1000)
        try:
            if request.path == "/json":
                body = json.dumps(self.snapshot).encode()
            else:
                body = fetch(self.exporter.url + request.path)
        except urllib.error.HTTPError as error:
            request.send_error(error.code)
            return
        request.send_response(200)
        request.send_header("Content-Type", mimetypes.guess_type(request.path)[0] or "text/html")
        request.end_headers()
        request.wfile.write(body)


def with_hostile_names(snapshot):
    """The exporter removes control codes itself, but a view must not rely on that."""
    snapshot = copy.deepcopy(snapshot)
    snapshot["hostname"] = HOSTILE
    gpu, job = snapshot["devices"][0], snapshot["jobs"][0]
    gpu["name"] = job["job_id"] = HOSTILE
    gpu["owners"] = [{"user": HOSTILE}]
    gpu["processes"][0]["owner"] = {"namespace": HOSTILE, "pod": HOSTILE}
    frame = {"file": HOSTILE, "line": 1, "function": HOSTILE}
    job["verdict"] |= {"summary": HOSTILE, "evidence": [HOSTILE], "stack": [frame]}
    return snapshot


def with_ranks(snapshot, size, culprit):
    """The snapshot with this many ranks in its job, of which one is stuck."""
    snapshot = copy.deepcopy(snapshot)
    job = snapshot["jobs"][0]
    job["world_size"] = size
    waiting = job["ranks"][0] | {"uuid": None, "phase": "collective"}
    job["ranks"] = [waiting | {"rank": rank} for rank in range(size)]
    job["verdict"] |= {"state": "hung", "ranks": [culprit], "summary": f"rank {culprit} is stuck"}
    return snapshot


def stalled(snapshot, seconds):
    """The snapshot with the marks of a sampler that stopped this long ago."""
    driver = snapshot["driver"] | {"status": "Unavailable", "fault": True, "reason_code": "stale"}
    taken_ms = int(time.time() - seconds) * 1000
    return snapshot | {"driver": driver, "jobs": [], "last_update_ms": taken_ms}
