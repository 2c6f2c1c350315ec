"""Runs the image outside Kubernetes, on the sandbox's network."""

import contextlib

from tests.integration.cluster import images
from tests.support.exporter import Metrics, fetch
from tests.support.tools import require_tool


class Podman(contextlib.ExitStack):
    """Removes its containers on exit, and prints their log for pytest to show on a failure."""

    def __init__(self, sandbox, built, log):
        super().__init__()
        self._sandbox, self._log = sandbox, log
        options = ["--cgroup-manager=cgroupfs", "--events-backend=none", "--runtime=runc"]
        options.append("--runroot=/run/containers")  # Podman refuses a long path here.
        self._program = [require_tool("podman"), *built.storage, *options]

    def run(self, *arguments):
        return self._sandbox.run(*self._program, *arguments).strip()

    def start(self, options, arguments):
        logging = ["--log-driver=k8s-file", f"--log-opt=path={self._log}"]
        common = ["--detach", "--network=host", *logging]
        container = self.run("run", *common, *options, images.EXPORTER, *arguments)
        self.callback(self.run, "rm", "--force", "--time=0", container)
        self.callback(lambda: print(self._log.read_text()))
        return container

    def scrape(self, port):
        with self._sandbox.network():
            return Metrics(fetch(f"http://127.0.0.1:{port}/metrics").decode())
