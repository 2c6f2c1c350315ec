"""A real exporter process, and what it serves."""

import json
import os
import re
import subprocess
import sys
import tempfile
import urllib.request
from pathlib import Path

from prometheus_client.parser import text_string_to_metric_families

from tests.support.waiting import eventually

GPUVITALS = (sys.executable, "-m", "gpuvitals")
WEBSOCKET_UPGRADE = (
    b"GET /ws HTTP/1.1\r\nHost: x\r\nUpgrade: websocket\r\nConnection: Upgrade\r\n"
    b"Sec-WebSocket-Key: AAAAAAAAAAAAAAAAAAAAAA==\r\nSec-WebSocket-Version: 13\r\n\r\n"
)
_direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def fetch(url, headers=None, timeout=30):
    with _direct.open(urllib.request.Request(url, headers=headers or {}), timeout=timeout) as reply:
        return reply.read()


def isolated_env(folder):
    """Variables that keep an exporter away from this machine's jobs, state, kubelet and log."""
    (Path(folder) / "pages").mkdir(exist_ok=True)
    (Path(folder) / "no-sysfs").mkdir(exist_ok=True)
    return {
        "GPUVITALS_PAGE_DIR": f"{folder}/pages",
        "GPUVITALS_STATE_DIR": f"{folder}/state",
        "GPUVITALS_PATH_SYSFS": f"{folder}/no-sysfs",
        "GPUVITALS_PATH_KMSG": f"{folder}/no-kmsg",
        "GPUVITALS_PATH_POD_LOGS": f"{folder}/no-pod-logs",
        "GPUVITALS_PATH_POD_RESOURCES": f"{folder}/no-kubelet.sock",
    }


class Metrics:
    """One parsed scrape."""

    def __init__(self, text):
        self.text = text
        self.families = list(text_string_to_metric_families(text))
        self.samples = [sample for family in self.families for sample in family.samples]

    def select(self, name, /, **labels):
        wanted = {key: str(value) for key, value in labels.items()}.items()
        return [s for s in self.samples if s.name == name and wanted <= s.labels.items()]

    def value(self, name, /, **labels):
        """The value of the one matching series, or None if there is none."""
        found = self.select(name, **labels)
        assert len(found) <= 1, found
        return found[0].value if found else None


class Exporter:
    """`with Exporter("--flag", env=...) as exporter:` waits until it is ready.

    It listens on a free loopback port unless the arguments name an address. With `ready=False`
    it only waits until it listens. A variable set to None in `env` is removed.
    """

    def __init__(
        self, *args, env=None, command="serve", program=GPUVITALS, ready=True, echo_log=True
    ):
        self._folder = tempfile.TemporaryDirectory(prefix="gpuvitals-test-")
        self._log = Path(self._folder.name) / "log"
        self._wait_for_ready, self._echo_log = ready, echo_log
        args = [str(arg) for arg in args]
        if not any(arg.startswith("--web.listen-address") for arg in args):
            args.append("--web.listen-address=127.0.0.1:0")
        merged = {**os.environ, **isolated_env(self._folder.name), **(env or {})}
        with self._log.open("w") as log:
            self.process = subprocess.Popen(
                [*map(str, program), command, *args],
                env={key: str(value) for key, value in merged.items() if value is not None},
                cwd=self._folder.name,
                stdin=subprocess.DEVNULL,
                stderr=log,
            )

    def __enter__(self):
        try:
            eventually(lambda: self._urls() or self.process.poll() is not None)
            assert self._urls(), self.log()
            self.url = self._urls()[0]
            self.port = int(self.url.rpartition(":")[2])
            self.address = self.url.partition("//")[2]
            if self._wait_for_ready:
                eventually(lambda: self.get("/ready"))
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        self.stop()
        if self._echo_log:
            print(self.log())  # pytest shows it when the test fails.
        self._folder.cleanup()

    def _urls(self):
        return re.findall(r"listening on (https?://\S+:\d+)", self.log())

    def stop(self):
        self.process.terminate()
        try:
            return self.process.wait(30)
        except subprocess.TimeoutExpired:
            self.process.kill()
            raise

    def log(self):
        return self._log.read_text()

    def get(self, path, headers=None):
        return fetch(self.url + path, headers)

    def json(self, path="/json"):
        return json.loads(self.get(path))

    def metrics(self):
        return Metrics(self.get("/metrics").decode())
