"""Real jobs that never join, pause for work, skip a backward pass or die, under one exporter."""

import contextlib
import json
import os
import sys
import threading
from collections import defaultdict
from pathlib import Path

import pytest

from gpuvitals.ui.why import explain
from tests.support.exporter import Exporter
from tests.support.network import Network
from tests.support.tools import unavailable
from tests.support.waiting import eventually

pytestmark = pytest.mark.slow

SCENARIOS = Path(__file__).with_name("stoppage_scenarios.py")
HANG_AFTER = 3
PATIENCE = 120


def name_of(job):
    return job["job_id"].rpartition("-")[0]


class Watcher(threading.Thread):
    """Keeps every verdict and job id that the exporter has shown."""

    def __init__(self, exporter, folder):
        super().__init__(daemon=True)
        self.exporter, self.folder = exporter, folder
        self.verdicts, self.ids = defaultdict(list), defaultdict(set)
        self.ending = threading.Event()

    def run(self):
        while not self.ending.wait(0.3):
            for job in self.exporter.json()["jobs"]:
                self.verdicts[name_of(job)].append(job["verdict"])
                self.ids[name_of(job)].add(job["job_id"])

    def job(self, name):
        return [job for job in self.exporter.json()["jobs"] if name_of(job) == name][0]  # noqa: RUF015

    def settles_on(self, name, state, ranks, cause, words=""):
        def check():
            job = self.job(name)
            verdict = job["verdict"]
            said = (verdict["state"], verdict["ranks"], verdict["cause"])
            assert said == (state, ranks, cause), verdict["summary"]
            assert words in verdict["summary"]
            assert bool(verdict["advice"]) == (state in ("hung", "failed"))
            return verdict

        return eventually(check, PATIENCE, interval=0.25)


@contextlib.contextmanager
def memory_cgroup(limit):
    """Yields None where the test may not make one."""
    root = Path("/sys/fs/cgroup")
    is_v1 = (root / "memory").is_dir()
    folder = root / ("memory" if is_v1 else "") / f"gpuvitals-test-{os.getpid()}"
    try:
        folder.mkdir()
        (folder / ("memory.limit_in_bytes" if is_v1 else "memory.max")).write_text(str(limit))
    except OSError:
        yield None
    else:
        with contextlib.suppress(OSError):
            (folder / ("memory.swappiness" if is_v1 else "memory.swap.max")).write_text("0")
        yield folder
    finally:
        if folder.exists():
            eventually(lambda: not (folder / "cgroup.procs").read_text())
            folder.rmdir()


@pytest.fixture(scope="module")
def cgroup():
    with memory_cgroup(200 << 20) as folder:
        yield folder


@pytest.fixture(scope="module")
def watcher(tmp_path_factory, cgroup):
    folder = tmp_path_factory.mktemp("stoppages")
    pages = {"GPUVITALS_PAGE_DIR": folder / "pages"}
    env = {**pages, "MASTER_ADDR": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": 1}
    command = [sys.executable, SCENARIOS, folder, *filter(None, [cgroup])]
    with Network(0) as network, network.outside.entered():
        network.start(network.outside, command, env, folder / "log")
        with_cgroups = {**pages, "GPUVITALS_PATH_SYSFS": "/sys"}
        elsewhere = {"GPUVITALS_PAGE_DIR": folder / "other-pages"}
        flag = f"--job.hang-after={HANG_AFTER}s"
        with (
            Exporter(flag, "--web.listen-address=127.0.0.1:9477", env=with_cgroups) as exporter,
            Exporter(flag, "--web.listen-address=127.0.0.1:9478", env=elsewhere),
        ):
            watcher = Watcher(exporter, folder)
            watcher.start()
            eventually(lambda: len(watcher.job("raises_in_a_library")["ranks"]) == 2, PATIENCE)
            (folder / "begin").touch()
            yield watcher
            watcher.ending.set()
            watcher.join()


def test_a_rank_on_another_node_that_has_not_joined_is_named_with_its_place_and_may_still_come(
    watcher,
):
    words = "has not joined the process group, and is in late_to_join (stoppage_scenarios.py:"
    verdict = watcher.settles_on("late_to_join", "hung", [1], "rendezvous", words)
    assert verdict["evidence"][0].endswith(": ranks 0, 2")
    assert verdict["location"]["function"] == "late_to_join"
    assert verdict["stacks"][0]["ranks"] == [1]
    (watcher.folder / "join").touch()
    watcher.settles_on("late_to_join", "finished", [], None)
    assert len(watcher.ids["late_to_join"]) == 1


def test_the_rank_that_should_host_the_store_is_named_too(watcher):
    watcher.settles_on("without_its_store", "hung", [0], "rendezvous", "in mount_the_dataset")


def test_ranks_that_never_started_are_named(watcher):
    watcher.settles_on("never_started", "hung", [2, 3], "rendezvous", "ranks 2-3 never came")


def test_a_rank_that_is_stuck_in_generate_is_hung_and_like_stacks_are_grouped(watcher):
    verdict = watcher.settles_on("stuck_in_generate", "hung", [1], "compute", "stuck in generate")
    line = SCENARIOS.read_text().splitlines()[verdict["location"]["line"] - 1]
    assert line.strip() == "time.sleep(3600)"
    assert [group["ranks"] for group in verdict["stacks"]] == [[1], [0, 2]]
    lines = explain(watcher.job("stuck_in_generate"))
    assert {"Stack of ranks 0, 2, innermost first:", verdict["advice"]} <= set(lines)


def test_work_that_goes_on_is_no_hang(watcher):
    work = {
        "runs_forward_passes": "runs forward passes",
        "writes_a_file": "reads or writes data",
        "computes": "keeps a CPU busy",
    }
    for name, words in work.items():

        def has_worked_for_long(name=name):
            return watcher.job(name)["ranks"][0]["paused_work_seconds"] > 2 * HANG_AFTER

        eventually(has_worked_for_long, PATIENCE, interval=0.25)
        watcher.settles_on(name, "starting", [], None, words)
    (watcher.folder / "go").touch()
    for name in work:
        watcher.settles_on(name, "finished", [], None)
        # A rank that is the last to start may keep its peer waiting in `run_rank`.
        hangs = [
            v["summary"]
            for v in watcher.verdicts[name]
            if v["state"] == "hung" and v["ranks"] == [0]
        ]
        assert [summary for summary in hangs if "run_rank" not in summary] == []
        assert watcher.job(name)["ranks"][0]["longest_pause_seconds"] < HANG_AFTER, name


def test_listening_for_forward_passes_leaves_the_compiler_alone(watcher):
    watcher.settles_on("compiles_after_a_pause", "finished", [], None)


def test_a_skipped_backward_pass_is_traced_to_its_step(watcher):
    words = "skipped a backward pass in step 8"
    verdict = watcher.settles_on("skips_a_batch", "hung", [1], "mismatch", words)
    assert "2 batches instead of 1" in verdict["evidence"][0]
    watcher.settles_on("skips_with_no_loader", "failed", [1], "mismatch", words)


def test_a_dead_worker_is_named_with_its_signal_and_no_innocent_line(watcher):
    verdict = watcher.settles_on("loses_a_worker", "failed", [1], "exited", "killed by SIGKILL")
    assert "lost a DataLoader worker (pid " in verdict["summary"]
    assert (verdict["location"], verdict["stack"]) == (None, [])


def test_an_exception_shows_its_innermost_frame_and_never_its_message(watcher):
    words = "raised JSONDecodeError in raw_decode (decoder.py:"
    verdict = watcher.settles_on("raises_in_a_library", "failed", [1], "exited", words)
    assert "called from <lambda> (stoppage_scenarios.py:" in verdict["summary"]
    assert verdict["location"]["file"] == str(SCENARIOS)
    words = "raised ValueError in a DataLoader worker"
    watcher.settles_on("raises_in_a_worker", "failed", [1], "exited", words)
    pages = b"".join(path.read_bytes() for path in (watcher.folder / "pages").iterdir())
    assert b"patient" not in pages + json.dumps(watcher.exporter.json()).encode()


def test_a_real_kill_for_lack_of_memory_is_told_by_the_kernel(watcher, cgroup):
    if cgroup is None:
        unavailable("this user cannot make a memory cgroup")
    (watcher.folder / "fill").touch()
    verdict = watcher.settles_on("fills_its_cgroup", "failed", [0], "oom", "the host's memory")
    assert "with a limit of 0.2 GiB" in verdict["evidence"][1]


def test_processes_that_only_import_torch_are_no_job(watcher):
    pages = [path.read_bytes() for path in (watcher.folder / "pages").iterdir()]
    assert sum(b"only_imports_torch-" in page for page in pages) == 2
    assert not {"only_imports_torch", "process"} & {name.split("-")[0] for name in watcher.ids}
