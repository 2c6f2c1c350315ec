"""Starts the modules of `scenarios` as real jobs, and collects what they leave behind.

TEST_JOB_PYTHON names another Python for the jobs, to try another version of it or of torch.
"""

import json
import os
import subprocess
import sys
from pathlib import Path

from gpuvitals.probe import probed_environment
from tests.support.page_decoder import read_pages
from tests.support.tools import ROOT

PYTHON = os.environ.get("TEST_JOB_PYTHON", sys.executable)
JOB_ENV = {
    "OMP_NUM_THREADS": "1",
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
    "PYTORCH_NVML_BASED_CUDA_CHECK": "1",  # The other check makes CUDA unusable in a fork.
}


def torchrun(ranks, python=PYTHON):
    meeting = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    return [python, "-m", "torch.distributed.run", *meeting, f"--nproc-per-node={ranks}"]


class Outcome:
    """One scenario's pages, results and stderr, each by rank."""

    def __init__(self, folder):
        self.pages = read_pages(folder / "pages")
        self.logs = [path.read_text() for path in sorted(folder.glob("*.log"))]
        self.codes = [int(path.read_text()) for path in sorted(folder.glob("*.code"))]
        self.pids = [int(path.read_text()) for path in sorted(folder.glob("*.pid"))]
        self._results = [json.loads(path.read_text()) for path in sorted(folder.glob("*.json"))]

    @property
    def results(self):
        assert self.codes == [0] * len(self._results), "\n".join(self.logs)
        return self._results

    @property
    def result(self):
        (result,) = self.results
        return result

    @property
    def page(self):
        assert len(self.pages) == 1, self.logs
        return self.pages[0]

    @property
    def warnings(self):
        lines = "\n".join(self.logs).splitlines()
        return [line for line in lines if line.startswith("gpuvitals:")]


def run_scenarios(module, folder, *names, ranks=None, bootstrap=False, env=None, python=PYTHON):
    """Runs the named scenarios, or all. Without `bootstrap`, each starts the probe or does not.

    `module` is one of `scenarios`, or the full name of any other.
    """
    module = module if "." in module else f"tests.unit.probe.scenarios.{module}"
    paths = os.pathsep.join([str(ROOT), str(ROOT / "exporter")])
    environ = {**os.environ, **JOB_ENV, "PYTHONPATH": paths, "XDG_CACHE_HOME": f"{folder}/.cache"}
    environ.update(GPUVITALS_PAGE_DIR=f"{folder}/.outside", **(env or {}))
    launcher = torchrun(ranks, python) if ranks else [python]
    job = subprocess.run(
        [*launcher, "-m", module, str(folder), *names],
        env=probed_environment(environ) if bootstrap else environ,
        cwd=folder,
        capture_output=True,
        text=True,
    )
    assert job.returncode == 0, job.stderr
    # Under torchrun the process that forks the scenarios looks like a rank that has yet to join.
    outside = [page.identity.get("session_at") for page in read_pages(folder / ".outside")]
    assert outside in ([], [-1] * (ranks or 0)), "a launcher or an idle process wrote a page"
    return {path.name: Outcome(path) for path in Path(folder).glob("[a-z]*") if path.is_dir()}
