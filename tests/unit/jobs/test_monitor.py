import gc
import os
import pwd
import tracemalloc

import pytest

from gpuvitals.devices.model import Device, Process
from gpuvitals.jobs import tracker
from gpuvitals.jobs.grouping import RENDEZVOUS_TIMEOUT
from gpuvitals.jobs.pages.reader import RECENT_STEPS, PageReader
from gpuvitals.json_api.jobs import training_json
from gpuvitals.probe.formats.layout import Device as Memory
from gpuvitals.probe.formats.layout import Group, Header, TimedStep
from gpuvitals.workloads.model import NOBODY, Owner
from tests.support.tools import require_root

POD = Owner("research", "trainer-0", "main")


def median_ms(rank, name):
    seconds = rank.latencies[name].sketch.quantile(0.5)
    return seconds and seconds * 1e3


def test_quantiles_follow_a_change_within_the_window_and_totals_keep_everything(bench):
    writer = bench.rank()
    for _ in range(100):
        writer.step(loader_ms=30, times=5)
        rank = bench.only_rank()
    assert median_ms(rank, "dataloader_wait") == pytest.approx(30, rel=0.01)
    for _ in range(60):
        writer.step(loader_ms=5)
        rank = bench.only_rank()
    recent = rank.latencies["dataloader_wait"]
    assert recent.sketch.quantile(1) == pytest.approx(0.005, rel=0.01)
    assert 50 <= recent.count <= 60
    assert rank.recent_breakdown.shares()["dataloader"] == pytest.approx(0.05)
    assert rank.breakdown.dataloader == pytest.approx(500 * 0.030 + 60 * 0.005)


def test_an_idle_window_has_no_quantiles(bench):
    bench.rank().step()
    assert median_ms(bench.only_rank(), "step")
    rank = bench.only_rank(after=61)
    assert (median_ms(rank, "step"), rank.recent_breakdown.shares()) == (None, None)


def test_a_restarted_exporter_does_not_take_old_samples_for_recent_ones(bench):
    writer = bench.rank().step(loader_ms=90, times=50)
    bench.clock.advance(3600)
    assert median_ms(bench.only_rank(), "dataloader_wait") is None
    writer.step(loader_ms=2)
    assert median_ms(bench.only_rank(), "dataloader_wait") == pytest.approx(2, rel=0.01)


@pytest.mark.slow
def test_memory_is_constant_however_long_a_job_runs(bench):
    writer = bench.rank()

    def run(samples):
        for _ in range(samples):
            writer.step(times=3)
            bench.sample(after=5)
        gc.collect()  # Which also empties the free lists.
        snapshot = tracemalloc.take_snapshot()
        # The thread that watches for exits holds a buffer only while it polls.
        ours = [
            tracemalloc.Filter(True, "*/gpuvitals/jobs/*"),
            tracemalloc.Filter(False, "*/exits.py"),
        ]
        return sum(trace.size for trace in snapshot.filter_traces(ours).traces)

    bench.sample()
    tracemalloc.start()
    try:
        early, late = run(100), run(300)
    finally:
        tracemalloc.stop()
    assert late - early < 300 * 50  # Less than one small object for each sample.


def test_steps_that_were_not_timed_get_the_collective_share_of_those_that_were(bench):
    writer = bench.rank()
    for _ in range(5):
        writer.step(all_reduce_ms=40).step(timed=False, times=3)
        rank = bench.only_rank()
    assert rank.breakdown == pytest.approx((0.2, 0.8, 1.0))
    assert (rank.collectives, rank.latencies["all_reduce"].count) == ({"0": 20}, 5)


def test_collective_time_that_was_never_measured_is_unknown_and_not_zero(bench):
    bench.rank().step(timed=False)
    assert bench.only_rank().breakdown == (pytest.approx(0.01), None, pytest.approx(0.09))


def test_parts_of_a_step_that_overlap_still_add_up_to_it(bench):
    bench.rank().step(ms=100, loader_ms=60, all_reduce_ms=90)
    assert bench.only_rank().breakdown == pytest.approx((0.06, 0.04, 0))


def test_each_timed_step_is_read_once_even_if_timed_late_or_across_the_rings_end(bench):
    writer = bench.rank().step(times=120)
    reader = PageReader(writer.path)

    def numbers():
        return [step.number for step in reader.new_steps(reader.read())]

    assert numbers() == list(range(122 - RECENT_STEPS, 122))
    writer.step(times=10)
    late = writer.page.end_step(bench.clock.ns + 10**12)
    writer.step(times=500, timed=False)  # The host is far ahead of its GPU.
    assert numbers() == list(range(122, 132))
    writer.page.add_timed_step(TimedStep(late, 9, 0, 5, {}))
    assert (numbers(), numbers()) == ([late], [])
    reader.close()


def test_a_collective_on_an_untimed_step_counts_as_progress(bench):
    writer = bench.rank().step()
    assert bench.only_rank(after=30).state.idle_seconds == pytest.approx(30)
    writer.page.groups[0][Group.ENQUEUED] += 1
    assert bench.only_rank().state.idle_seconds == 0
    assert bench.only_rank(after=4).state.idle_seconds == pytest.approx(4)


def test_a_stack_is_shown_only_until_the_rank_moves(bench):
    writer = bench.rank().step()
    writer.page.set_stack([("train.py", 7, "load")], bench.clock.ns)
    assert bench.only_rank().state.stack == (("train.py", 7, "load"),)
    writer.step()
    assert bench.only_rank().state.stack == ()


def test_an_ended_job_stays_for_the_retention_and_then_its_pages_go(bench):
    early, late = (bench.rank(rank=rank, world_size=2).step() for rank in range(2))
    early.finish()
    (job,) = bench.sample(after=1000).jobs
    assert ([r.state.life for r in job.ranks], job.ended_at) == (["finished", "running"], None)
    late.finish(1, "ValueError")
    (job,) = bench.sample(after=299).jobs
    assert [(r.state.life, r.state.error) for r in job.ranks][1] == ("crashed", "ValueError")
    assert job.ended_at == pytest.approx(bench.clock().unix - 299, abs=0.01)
    assert bench.sample(after=2).jobs == ()
    assert bench.sample().pages == 0
    assert os.listdir(bench.folder) == []


def test_a_page_that_cannot_be_removed_does_not_come_back(bench, monkeypatch):
    def refuse(*_, **__):
        raise PermissionError

    bench.rank().finish()
    monkeypatch.setattr(os, "unlink", refuse)
    assert [bench.sample(after=400).pages for _ in range(3)] == [0, 0, 0]
    assert len(os.listdir(bench.folder)) == 1


def test_a_rank_keeps_reporting_after_its_file_is_removed(bench):
    writer = bench.rank()
    bench.sample()
    os.unlink(writer.path)
    writer.step(times=4)
    assert bench.only_rank().state.steps == 5


def test_an_elastic_restart_replaces_the_ranks_of_the_earlier_attempt(bench):
    for rank in range(2):
        bench.rank(rank=rank, world_size=2).step(times=9).finish(1)
    bench.rank(attempt=1).step()
    (job,) = bench.sample().jobs
    assert (job.world_size, [rank.state.steps for rank in job.ranks]) == (1, [2])


def test_a_second_claim_to_a_running_rank_is_counted_and_not_shown(bench):
    bench.rank().step(times=5)
    bench.sample()
    bench.rank()
    assert bench.only_rank().state.steps == 6
    assert bench.sample().pages_skipped["conflict"] == 1


def test_another_user_cannot_join_or_replace_a_running_job(bench):
    require_root()
    bench.rank(world_size=2)
    bench.sample()
    os.chown(bench.rank(rank=1, world_size=2, attempt=9).path, 12345, 12345)
    ranks = {job.job_id: [rank.state.rank for rank in job.ranks] for job in bench.sample().jobs}
    assert ranks == {"job": [0], "job@12345": [1]}
    assert bench.sample().pages_skipped["conflict"] == 1


def test_a_rank_that_has_met_nobody_is_shown_alone_after_a_while(bench):
    bench.rank(job_id=None)
    assert bench.sample().jobs == ()
    (job,) = bench.sample(after=RENDEZVOUS_TIMEOUT).jobs
    assert job.job_id.startswith(f"process-{os.getpid()}-")


def test_pid_and_owner_come_from_the_kernel_whatever_the_page_says(bench):
    bench.owner_of = {os.getpid(): POD, 1: Owner(user="victim")}.get
    bench.rank(pid=1)
    rank = bench.only_rank()
    assert (rank.state.pid, rank.owner) == (os.getpid(), POD)


def test_the_owner_outlives_the_process(bench):
    bench.owner_of = lambda _: POD
    writer = bench.rank()
    bench.sample()
    writer.die()
    bench.owner_of = lambda _: Owner(user="next-to-get-the-pid")
    rank = bench.only_rank(after=10)
    assert (rank.state.life, rank.owner) == ("killed", POD)


def test_a_reused_pid_does_not_revive_a_dead_page_or_lend_it_an_owner(bench):
    bench.owner_of = lambda _: POD
    bench.rank(pid=os.getpid(), start_ticks=0).die()
    rank = bench.only_rank()
    assert (rank.state.life, rank.owner) == ("killed", Owner(user=pwd.getpwuid(os.geteuid())[0]))


def test_an_owner_that_is_learnt_late_is_taken_up(bench):
    bench.rank()
    bench.owner_of = lambda _: NOBODY
    bench.sample()
    bench.owner_of = lambda _: POD
    assert bench.only_rank(after=6).owner == POD


@pytest.mark.parametrize(
    ("named", "listed_on", "expected"),
    [
        ("GPU-b", [0, 1], (1, "GPU-b")),
        (None, [1], (1, "GPU-b")),
        ("MIG-c", [0], (0, "GPU-a")),
        (None, [0, 1], (None, "")),
        ("GPU-z", [], (None, "GPU-z")),
    ],
)
def test_a_ranks_gpu_is_the_one_it_names_or_the_only_one_it_uses(bench, named, listed_on, expected):
    own = (Process(os.getpid(), 1, 1),)
    bench.devices = [
        Device(index, uuid, processes=own * (index in listed_on))
        for index, uuid in enumerate(["GPU-a", "GPU-b"])
    ]
    bench.rank(gpu_uuid=named)
    state = bench.only_rank().state
    assert (state.gpu, state.gpu_uuid) == expected


def with_gpu(bench, uuid="GPU-a", free=10, total=80, age=0.0):
    writer = bench.rank(job_id=f"{uuid}-{free}")
    row = writer.page.devices[writer.page.add_device(uuid, 0)]
    row[Memory.ALLOCATED], row[Memory.PEAK_ALLOCATED] = 5, 7
    row[Memory.CUDA_FREE], row[Memory.CUDA_TOTAL] = free, total
    row[Memory.CUDA_READ_AT_UNIX] = round((bench.clock().unix - age) * 1e9)
    bench.devices = [Device(0, "GPU-a")]
    return writer


def test_the_newest_possible_cuda_reading_of_a_known_gpu_is_used_until_it_is_stale(bench):
    with_gpu(bench, free=30, age=2)
    with_gpu(bench, free=20, age=1)
    with_gpu(bench, free=81)
    with_gpu(bench, free=5, age=-3600)
    with_gpu(bench, uuid="GPU-elsewhere")
    assert {uuid: m.free_bytes for uuid, m in bench.sample().cuda_memory.items()} == {"GPU-a": 20}
    assert bench.sample(after=tracker.CUDA_MEMORY_FRESH_FOR).cuda_memory == {}


def test_an_ended_rank_holds_no_memory_but_keeps_its_peak(bench):
    writer = with_gpu(bench)
    assert bench.only_rank().memory == (("GPU-a", 0, 5, None, 7),)
    writer.finish()
    training = bench.sample()
    assert training.jobs[0].ranks[0].memory == (("GPU-a", 0, None, None, 7),)
    assert training.cuda_memory == {}


def test_a_gpu_that_is_named_but_not_yet_filled_in_is_not_shown_as_empty(bench):
    writer = with_gpu(bench)
    writer.page.words[Header.DEVICES] = 0
    assert bench.only_rank().memory == ()
    writer.page.words[Header.DEVICES] = 1
    assert len(bench.only_rank().memory) == 1


def test_a_process_group_that_is_made_anew_keeps_one_set_of_series(bench):
    writer = bench.rank().step(times=3)
    slot = writer.page.add_group("0", [0], "gloo")
    writer.page.groups[slot][Group.ENQUEUED] = 1
    writer.page.collective_series(slot, "all_reduce").count_call(1000)
    training = bench.sample()
    assert [c["calls"] for c in training_json(training)["jobs"][0]["ranks"][0]["collectives"]] == [
        4
    ]
    assert training.jobs[0].ranks[0].collectives == {"0": 4}


@pytest.mark.parametrize(("node_name", "shown"), [("gpu-node-7", "gpu-node-7"), ("", "train-0")])
def test_a_rank_in_a_pod_is_shown_on_its_node(bench, monkeypatch, node_name, shown):
    monkeypatch.setenv("NODE_NAME", node_name)
    bench.restart()
    bench.rank(host="train-0")
    (job,) = training_json(bench.sample())["jobs"]
    assert job["ranks"][0]["host"] == shown
