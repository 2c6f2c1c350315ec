"""Real torchrun, real probes, real exporters and a real Prometheus."""

import contextlib
import json
import statistics
import sys
import time
from pathlib import Path

import psutil
import pytest

from tests.support.exporter import GPUVITALS, Exporter, fetch
from tests.support.prometheus import Prometheus, promtool_complaints
from tests.support.tools import free_port
from tests.support.waiting import eventually

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]

STARTING = 400  # Seconds for many ranks to import torch on few cores.


class Training:
    def __init__(self, spawn, folder, name, ranks, *flags):
        self._stop, self._log = folder / f"{name}.stop", folder / f"{name}.log"
        torchrun = (
            *(sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={ranks}"),
            *("--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"),
            f"--rdzv-id={name}",
        )
        script = (Path(__file__).with_name("training.py"), self._stop)
        with self._log.open("w") as log:
            self.run = spawn(*GPUVITALS, "run", *flags, "--", *torchrun, *script, stderr=log)

    def finish(self):
        self._stop.touch()
        assert self.run.wait(STARTING) == 0, self._log.read_text()
        return self._log.read_text()

    def naps(self, rank):
        return json.loads(Path(f"{self._stop}.{rank}").read_text())

    def abandon(self):
        """torchrun puts its ranks in sessions of their own, out of reach of the fixture."""
        print(self._log.read_text())
        if self.run.poll() is None:
            for child in psutil.Process(self.run.pid).children(recursive=True):
                with contextlib.suppress(psutil.Error):
                    child.kill()


@pytest.fixture
def train(spawn, tmp_path, env):
    env["GLOO_SOCKET_IFNAME"] = "lo"
    with contextlib.ExitStack() as stack:

        def train(*arguments):
            training = Training(spawn, tmp_path, *arguments)
            stack.callback(training.abandon)
            return training

        yield train


def steps_by_rank(exporter):
    return [rank["steps"] for job in exporter.json()["jobs"] for rank in job["ranks"]]


def test_a_job_is_measured_while_exporters_come_and_go(train, env, tmp_path):
    pages = Path(env["GPUVITALS_PAGE_DIR"])
    job = train("sleepy", 2, "--no-serve")
    eventually(lambda: len(list(pages.glob("*.page"))) == 2, STARTING)
    (pages / "corrupt.page").write_bytes(bytes(next(pages.glob("*.page")).stat().st_size))
    (pages / "linked.page").symlink_to("corrupt.page")
    flags = (f"--page-dir={pages}", "--latency.window=1h", "--sample.interval=200ms")

    with Exporter(*flags) as killed:
        eventually(lambda: sum(steps > 10 for steps in steps_by_rank(killed)) == 2)
        before = max(steps_by_rank(killed))
        killed.process.kill()

    with Exporter(*flags) as exporter, Prometheus(tmp_path / "prom", [exporter.address]) as prom:
        eventually(lambda: min(steps_by_rank(exporter), default=0) > before + 60)
        pids = [rank["pid"] for rank in exporter.json()["jobs"][0]["ranks"]]
        assert [psutil.Process(pid).environ()["RANK"] for pid in pids] == ["0", "1"]
        summary = job.finish()
        eventually(lambda: [up for _, up in prom.query("gpuvitals_rank_up")] == [0, 0])

        for rank in range(2):
            slept, name = job.naps(rank), "gpuvitals_rank_dataloader_wait_seconds"
            ((_, median),) = prom.query(f'{name}{{rank="{rank}",quantile="0.5"}}')
            assert median == pytest.approx(statistics.median_low(slept), rel=0.05)
            assert median > 0.030 * 0.99
            assert prom.query(f'{name}_count{{rank="{rank}"}}')[0][1] == len(slept)
        merged = "sum by (le) (gpuvitals_job_dataloader_wait_seconds_bucket)"
        assert 0.025 < prom.query(f"histogram_quantile(0.1, {merged})")[0][1] <= 0.05
        owned = "gpuvitals_rank_step_seconds_count * on (job_id, rank) group_left (user, pid)"
        joined = prom.query(f"{owned} gpuvitals_rank_info")
        assert sorted(int(labels["pid"]) for labels, _ in joined) == sorted(pids)
        assert all(labels["user"] and steps > 60 for labels, steps in joined)
        skipped = prom.query("gpuvitals_probe_pages_skipped_total > 0")
        assert {labels["reason"]: n for labels, n in skipped} == {"corrupt": 1, "linked": 1}

        document = exporter.json()
        assert promtool_complaints(exporter.metrics().text) == ""
    both = statistics.median_low(job.naps(0) + job.naps(1))
    assert document["dataloader_wait_p50_ms"] == pytest.approx(both * 1e3, rel=0.05)
    assert (document["allreduce_backend"], document["cuda_latency_samples"]) == ("gloo", 0)
    assert 0 < document["nccl_allreduce_p50_ms"] <= document["nccl_allreduce_p99_ms"]
    assert document["jobs"][0]["verdict"]["state"] == "finished"
    assert all(part in summary for part in ("2 ranks", "% loader wait", "all-reduce"))


def test_eight_ranks_and_a_second_job_share_one_port_and_outlast_its_first_server(train, tmp_path):
    address = f"127.0.0.1:{free_port()}"
    flag = f"--web.listen-address={address}"
    first = train("first", 8, flag)
    eventually(lambda: fetch(f"http://{address}/ready"))
    second = train("second", 1, flag)

    with Prometheus(tmp_path / "prom", [address]) as prom:

        def ranks(condition):
            rows = prom.query(f"count by (job_id) ({condition})")
            return {labels["job_id"].partition("-")[0]: count for labels, count in rows}

        training = "gpuvitals_rank_step_seconds_count > 3"
        eventually(lambda: ranks(training) == {"first": 8, "second": 1}, STARTING, interval=0.5)
        assert "listening on" in first.finish()

        # The first run has gone, so from here on only the second can answer.
        ended_at = time.time()
        fresh = f"and on () gpuvitals_last_sample_timestamp_seconds > {ended_at}"
        eventually(lambda: ranks(f"gpuvitals_rank_up == 0 {fresh}") == {"first": 8})
        eventually(lambda: ranks(f"gpuvitals_rank_up == 1 {fresh}") == {"second": 1})
        eventually(lambda: ranks('gpuvitals_job_state{state="finished"} == 1') == {"first": 1})
    log = second.finish()
    assert "listening on" in log
    assert "in use" not in log
