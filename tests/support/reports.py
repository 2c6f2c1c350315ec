"""Reports, recorded from pages on the test's clock or copied from the stored one."""

import json
import socket
from contextlib import contextmanager
from pathlib import Path

from gpuvitals.json_api.records import as_dict
from gpuvitals.reports.archive import Archive
from gpuvitals.reports.folder import file_name
from gpuvitals.reports.recorder import Recorder
from gpuvitals.settings import Settings
from tests.support.tools import ROOT

VERSION_1 = ROOT / "tests/unit/reports/version-1.json"


def stored_report(**changes):
    """A job of two ranks that straggled, recovered, hung and was then ended."""
    return json.loads(VERSION_1.read_text()) | changes


def save(state_dir, report):
    path = Path(state_dir, "reports", file_name(report["job_id"], report["host"], report["uid"]))
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(report))
    return path


@contextmanager
def refusing_address():
    """A loopback port that is ours, and at which nothing listens."""
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        yield f"127.0.0.1:{held.getsockname()[1]}"


class Recording:
    """The samples of a `Bench`, and a recorder of them."""

    def __init__(self, bench, state_dir):
        self.bench, self.state_dir = bench, Path(state_dir)
        self.restart()

    def restart(self, **options):
        self.bench.restart(job_hang_after=10)
        self.restart_recorder(**options)

    def restart_recorder(self, **options):
        """For running ranks: their lock is this process's, and goes when a monitor closes."""
        self.recorder = Recorder(Settings(state_dir=str(self.state_dir)), **options)

    def sample(self, after=1, is_last=False):
        training = self.bench.sample(after)
        jobs = (*training.jobs, *training.expired)
        self.recorder.record(jobs, self.bench.devices, self.bench.clock().unix, is_last)
        return training

    def train(self, ranks, seconds, late_ms=0):
        """Steps take 100 ms, and `late_ms` more, for which the last rank waits for its loader."""
        for _ in range(seconds):
            for rank in ranks:
                own, others = (late_ms, 0) if rank is ranks[-1] else (0, late_ms)
                rank.step(100 + late_ms, 10 + own, 20 + others, times=1000 // (100 + late_ms))
            self.sample()

    def report(self, job_id="job"):
        return as_dict(Archive(str(self.state_dir)).report(job_id))

    def states(self, job_id="job"):
        return [period["verdict"]["state"] for period in self.report(job_id)["timeline"]]
