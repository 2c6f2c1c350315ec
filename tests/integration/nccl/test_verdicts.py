"""A real exporter's verdicts on NCCL jobs, each with one known fault."""

import os
import signal
import subprocess
import time

import pytest

from gpuvitals.cli.flight_recorder import job_json
from gpuvitals.util.errors import UsageError
from tests.integration.nccl.rigs import RIGS, start_rig
from tests.support.exporter import Exporter
from tests.support.launching import JOB_ENV
from tests.support.tools import ROOT
from tests.support.waiting import eventually

pytestmark = pytest.mark.slow

HANG_AFTER = 4
PATIENCE = 60
FAULTS = ("straggler", "hung", "failed")


class Job:
    def __init__(self, exporter, pids, folder):
        self.exporter, self.pids, self.folder = exporter, pids, folder
        self.faults = []  # The different ones that were named, in order.

    def json(self):
        jobs = self.exporter.json()["jobs"]
        job = [job for job in jobs if job["ranks"][0]["pid"] in self.pids][0]  # noqa: RUF015
        verdict = job["verdict"]
        said = (verdict["state"], verdict["ranks"], verdict["cause"])
        if verdict["state"] in FAULTS and said not in self.faults:
            self.faults.append(said)
        return job

    def settles_on(self, state, ranks, cause, words="", late_ms=None):
        def check():
            job = self.json()
            verdict = job["verdict"]
            assert (verdict["state"], verdict["ranks"], verdict["cause"]) == (state, ranks, cause)
            assert words in " ".join([verdict["summary"], *verdict["evidence"]])
            if late_ms:
                late = self.exporter.metrics().value(
                    "gpuvitals_rank_lateness_seconds", job_id=job["job_id"], rank=ranks[0]
                )
                assert late * 1000 == pytest.approx(late_ms, rel=0.15)
            return job

        return eventually(check, PATIENCE, interval=0.25)

    def ask_for_dumps(self):
        for pipe in self.folder.glob("dump-now-*"):
            pipe.write_text("now")

    def dumps_say(self, ranks, cause, words=""):
        """`why --flight-recorder`, on the files that torch itself has written."""

        def check():
            assert len(list((self.folder / "dumps").iterdir())) == len(self.pids)
            try:
                verdict = job_json(str(self.folder / "dumps"))["verdict"]
            except UsageError as error:  # torch may still be writing one.
                raise AssertionError from error
            assert (verdict["state"], verdict["ranks"], verdict["cause"]) == ("hung", ranks, cause)
            assert words in " ".join([verdict["summary"], *verdict["evidence"]])
            return verdict

        return eventually(check, PATIENCE, interval=0.25)


@pytest.fixture(scope="module", params=RIGS)
def rig(request, tmp_path_factory):
    return start_rig(request.param, tmp_path_factory.mktemp("gpus"))


@pytest.fixture(scope="module")
def services(rig, tmp_path_factory):
    pages = {"GPUVITALS_PAGE_DIR": str(tmp_path_factory.mktemp("pages"))}
    env = {**os.environ, **JOB_ENV, **rig.job_env, **pages}
    env["PYTHONPATH"] = os.pathsep.join([str(ROOT), str(ROOT / "exporter")])
    env["TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC"] = "500"  # torch would wait a minute to abort.
    command = [rig.python, "-m", "tests.integration.nccl.faulty_jobs"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with (
        Exporter(f"--job.hang-after={HANG_AFTER}s", env={**rig.env, **pages}) as exporter,
        subprocess.Popen(command, env=env, **pipes) as launcher,
    ):
        yield exporter, launcher


@pytest.fixture
def start(services, tmp_path):
    exporter, launcher = services

    def start(name):
        print(name, tmp_path, file=launcher.stdin, flush=True)
        return Job(exporter, [int(pid) for pid in launcher.stdout.readline().split()], tmp_path)

    return start


def test_the_stuck_rank_stays_named_through_the_watchdogs_timeout(start):
    job = start("ddp_until_the_watchdog_fires")
    job.settles_on("hung", [1], "compute", "sleep_for_ever")
    job.settles_on("failed", [1], "compute", "ended during a hang")
    os.kill(job.pids[1], signal.SIGTERM)  # As torchrun then does.
    eventually(lambda: job.json()["ranks"][1]["process_state"] == "killed")
    assert job.faults[-2:] == [("hung", [1], "compute"), ("failed", [1], "compute")]
    job.dumps_say([1], "compute", "rank 0 reached all_reduce #")


@pytest.mark.parametrize(
    ("name", "rank", "cause", "late_ms"),
    [
        ("ddp_with_a_slow_loader", 1, "dataloader", 80),
        ("fsdp_with_a_slow_gpu", 1, "compute", 90),
        ("pipeline_with_a_slow_stage", 2, "compute", 80),
        ("ddp_far_ahead", 1, "compute", 60),
        ("only_barriers", 1, "compute", 60),
        ("graph_with_a_slow_loader", 1, "dataloader", 80),
    ],
)
def test_a_late_rank_is_named_with_its_true_lateness(start, name, rank, cause, late_ms):
    start(name).settles_on("straggler", [rank], cause, late_ms=late_ms)


@pytest.mark.parametrize(
    ("name", "ranks", "cause", "words"),
    [
        ("pipeline_with_a_stuck_stage", [1], "compute", "is stuck in sleep_for_ever"),
        ("graph_with_a_stuck_host", [1], "compute", "is stuck in sleep_for_ever"),
        ("holding_the_gil", [1], "compute", "holds the GIL"),
        ("ddp_with_a_stuck_gpu", [1], "gpu", "its GPU never started"),
    ],
)
def test_a_stuck_rank_is_named(start, name, ranks, cause, words):
    job = start(name)
    job.settles_on("hung", ranks, cause, words)
    if name in ("pipeline_with_a_stuck_stage", "ddp_with_a_stuck_gpu"):
        job.ask_for_dumps()
        job.dumps_say(ranks, cause)


def test_a_rank_that_never_joins_is_named(start):
    start("never_joins").settles_on("hung", [1], "rendezvous", "is in sleep_for_ever")


def test_forward_passes_are_work_and_a_host_that_only_waits_for_its_gpu_is_not(start):
    job = start("estimates_the_loss_alone")

    def has_worked_for_long():
        return job.json()["ranks"][0]["paused_work_seconds"] > HANG_AFTER + 1

    eventually(has_worked_for_long, PATIENCE, interval=0.25)
    assert "hung" not in [state for state, _, _ in job.faults]
    (job.folder / "enough").touch()
    job.settles_on("hung", [0], "compute", "is stuck in estimate_loss")


def test_a_skipped_backward_pass_is_traced_to_its_step(rig, start):
    emulator_only(rig, "what NCCL does with unlike collectives is undefined")
    start("skips_a_backward_pass").settles_on("hung", [1], "mismatch", "backward pass in step 16")


def test_a_rank_that_runs_out_of_gpu_memory_is_named_with_the_line(start):
    job = start("out_of_gpu_memory").settles_on("failed", [1], "oom", "it had reserved")
    assert job["verdict"]["location"]["file"].endswith("faulty_jobs.py")


def emulator_only(rig, reason):
    if rig.is_real:
        pytest.skip(reason)


def test_a_skipped_collective_is_a_mismatch_at_the_one_that_the_watchdog_would_name(rig, start):
    emulator_only(rig, "what NCCL does with unlike collectives is undefined")
    start("skips_one_of_two").settles_on("hung", [1], "mismatch", "reached all_reduce #33 ")


def test_unlike_sizes_are_a_mismatch_though_the_hosts_have_issued_more(rig, start):
    emulator_only(rig, "what NCCL does with unlike collectives is undefined")
    words = "rank 1 called all_reduce of 2000000 bytes"
    job = start("different_sizes")
    job.settles_on("hung", [], "mismatch", words)
    job.ask_for_dumps()
    verdict = job.dumps_say([], "mismatch", words)
    assert verdict["location"]["function"] == "different_sizes"


def test_a_rank_that_skips_a_collective_and_finishes_is_a_mismatch(start):
    start("skips_its_only_one").settles_on("failed", [1], "mismatch", "skipped a collective")


def test_slow_collectives_with_no_late_rank_are_the_network(rig, start):
    emulator_only(rig, "a real link cannot be slowed from here")
    start("slow_wire").settles_on("straggler", [], "network")


def test_a_loader_wait_that_the_gpu_hides_is_no_fault_and_no_part_of_the_step(start):
    job = start("ddp_with_a_hidden_loader")
    eventually(lambda: job.json()["ranks"][1]["steps"] > 60, PATIENCE, interval=0.25)
    rank = job.settles_on("healthy", [], None)["ranks"][1]
    assert rank["dataloader_wait"]["p50_ms"] > 99
    assert job.faults == []


def test_replays_that_are_queued_far_ahead_are_progress(start):
    job = start("graph_far_ahead")
    eventually(lambda: job.json()["ranks"][0]["steps"] == 501, PATIENCE)
    until = time.monotonic() + 2 * HANG_AFTER
    while time.monotonic() < until:
        job.json()
        time.sleep(0.25)
    job.settles_on("healthy", [], None, "in CUDA graphs")
    assert job.faults == []
