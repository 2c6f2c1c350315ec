"""What the probe measures on NCCL, against times that the jobs know."""

import statistics

import pytest

from gpuvitals.probe.formats.layout import OPS, UNKNOWN
from tests.integration.nccl.rigs import RIGS, start_rig
from tests.support.launching import run_scenarios

pytestmark = [pytest.mark.slow, pytest.mark.timeout(600)]

LATE_MS, WIRE_MS, BUCKET_MS = 40, 10.05, 8.44
OPERATIONS = ("all_reduce", "all_gather", "reduce_scatter", "broadcast", "reduce", "all_to_all")
OPERATIONS += ("uneven_all_gather", "gather", "gather_single")
AWAITED_AT_ONCE = (
    *OPERATIONS,
    *(f"async_{name}" for name in OPERATIONS),
    *("coalesced", "coalesced_on_device", "coalesced_on_device_sync", "functional"),
    *("send_and_receive", "batched_transfers", "side_stream"),
)


@pytest.fixture(scope="module", params=RIGS)
def rig(request, tmp_path_factory):
    return start_rig(request.param, tmp_path_factory.mktemp("gpus"), queue_depth=4096)


@pytest.fixture(scope="module")
def jobs(rig, tmp_path_factory):
    folder = tmp_path_factory.mktemp("timing")
    return run_scenarios(
        "tests.integration.nccl.timing_jobs", folder, ranks=2, env=rig.job_env, python=rig.python
    )


def both_ranks(jobs, case):
    results = jobs["every_way_to_wait"].results
    if case.endswith("gather_single") and case not in results[0]:
        pytest.skip("this torch has no gather_single")
    return [result[case] for result in results]


def waited_ms(result):
    return result["step"]["collective_time"] / 1e6


def about(milliseconds, rig):
    return pytest.approx(milliseconds, abs=10 if rig.is_real else 0.5)


def test_no_job_has_a_failed_part(jobs):
    assert {name: job.warnings for name, job in jobs.items() if job.warnings} == {}


@pytest.mark.parametrize("case", AWAITED_AT_ONCE)
def test_the_early_rank_waits_for_the_late_one_and_then_for_the_wire(rig, jobs, case):
    early, late = both_ranks(jobs, case)
    operations = 2 if case == "batched_transfers" else 1
    assert early["count"] == late["count"] == operations
    assert waited_ms(early) - waited_ms(late) == about(LATE_MS, rig)
    for result in (early, late):
        assert result["ms"] / operations == about(waited_ms(result), rig)
    if not rig.is_real:
        # An older torch does an all-to-all as sends, which share the emulator's wire.
        wires = (WIRE_MS, WIRE_MS / 2) if case.endswith("all_to_all") else (WIRE_MS,)
        assert waited_ms(late) in [about(wire, rig) for wire in wires]


def test_a_coalesced_launch_has_the_bytes_of_all_its_parts(jobs):
    for case in ("coalesced", "coalesced_on_device", "coalesced_on_device_sync"):
        assert both_ranks(jobs, case)[0]["bytes"] == 10_000_000


@pytest.mark.parametrize("way", ["", "side_stream_"])
def test_only_waiting_that_compute_does_not_hide_counts_in_the_step(rig, jobs, way):
    assert [waited_ms(r) for r in both_ranks(jobs, f"{way}hidden")] == [about(0, rig)] * 2
    early, late = both_ranks(jobs, f"{way}half_hidden")
    assert waited_ms(early) == about(early["ms"] - 30, rig)
    assert early["ms"] > LATE_MS * 0.9
    assert waited_ms(late) == about(0, rig)


def test_a_collective_that_ended_before_its_wait_has_no_duration(jobs):
    assert [result["count"] for result in both_ranks(jobs, "hidden")] == [0, 0]
    assert [result["count"] for result in both_ranks(jobs, "side_stream_hidden")] == [1, 1]


def test_a_step_that_waits_in_a_way_that_we_do_not_see_is_not_reported(jobs):
    for result in both_ranks(jobs, "by_its_future"):
        assert (result["count"], result["step"]) == (0, None)
    for result in both_ranks(jobs, "partly_by_its_future"):
        assert (result["count"], result["step"]) == (1, None)


def test_a_barrier_before_the_rank_has_chosen_its_gpu_does_not_end_the_timing(jobs):
    job = jobs["barrier_before_the_device_is_chosen"]
    assert job.results
    if not job.pages:
        pytest.skip("this needs two GPUs")
    assert [5 in page.timed_steps for page in job.pages] == [True, True]


def test_the_compiler_leaves_the_hook_on_replays_alone(jobs):
    assert max(jobs["replay_in_compiled_code"].results) <= 3


def test_a_barrier_does_not_count_the_gpus_backlog(jobs):
    assert jobs["barriers"].results
    for parity in (0, 1):  # The asynchronous ones, and the others.
        early, late = (
            statistics.median(page.step(n + parity)["collective_time"] / 1e6 for n in (2, 4, 6))
            for page in jobs["barriers"].pages
        )
        assert late < early < 150


@pytest.mark.parametrize("name", ["ddp", "ddp_with_reentrant_checkpoints"])
def test_each_of_ddps_buckets_is_timed_and_only_the_last_holds_the_step_up(rig, jobs, name):
    early, late = jobs[name].results
    assert early["count"] == late["count"] == 4
    assert waited_ms(early) - waited_ms(late) == about(LATE_MS, rig)
    if not rig.is_real:
        assert late["ms"] == about(4 * BUCKET_MS, rig)
        assert waited_ms(late) == about(BUCKET_MS, rig)


def test_torchs_timing_stays_off_where_it_would_break_overlap(rig, jobs):
    job = jobs["ddp_with_one_work_queue"]
    early, late = job.results
    assert early["count"] == late["count"] == 0
    assert job.pages[0].groups[0]["started"] == UNKNOWN
    assert waited_ms(early) - waited_ms(late) == about(LATE_MS, rig)


def test_torchs_timing_stays_off_where_many_other_collectives_would_pay_for_it(jobs):
    assert all(jobs["ddp_among_many_collectives"].results)
    assert jobs["ddp_among_many_collectives"].pages[0].groups[0]["started"] == UNKNOWN
    assert jobs["ddp"].pages[0].groups[0]["started"] > 0


def test_a_loader_wait_counts_in_the_step_only_while_the_gpu_is_idle(jobs):
    assert jobs["loader_beside_the_gpu"].results
    page = jobs["loader_beside_the_gpu"].pages[0]
    assert min(page.seconds("dataloader_wait")) > 0.099
    assert page.step(3)["loader_wait"] < 1e6
    assert max(page.step(n)["loader_wait"] for n in range(7, 12)) > 95e6
    assert page.header["timed_hidden_loader_wait"] > 95e6


def test_steps_are_reported_with_the_gpus_times_however_far_ahead_the_host_was(rig, jobs):
    job = jobs["host_far_ahead"]
    assert job.results
    for page in job.pages:
        assert page.header["timed_steps"] == 140
        durations = [step["duration"] / 1e6 for step in page.timed_steps.values()]
        assert statistics.median(durations) >= 2


def test_a_step_with_thousands_of_collectives_is_timed(jobs):
    assert jobs["thousands_of_collectives"].results
    for page in jobs["thousands_of_collectives"].pages:
        assert page.step(3)["groups"][0]["bytes"] == 4200 * 1000


def test_every_group_of_a_rank_with_many_is_followed_and_timed(jobs):
    for count, page in zip(jobs["many_groups"].results, jobs["many_groups"].pages, strict=True):
        assert [group["enqueued"] for group in page.groups] == [6] * count
        assert [group["bytes"] for group in page.step(3)["groups"]] == [2000] * count
        assert page.header["dropped"] == 0


def test_replays_are_steps_and_their_collectives_are_counted_but_not_timed(jobs):
    job = jobs["graph_with_an_optimizer"]
    assert job.results == [2.0 * 4**5] * 2
    for page in job.pages:
        assert page.header["steps"] == 1 + 5
        assert (page.groups[0]["enqueued"], page.groups[0]["completed"]) == (1 + 2 * 5, UNKNOWN)
        assert page.series("collective")["count"] <= 1  # Only the one before the capture.
        assert page.step(4)["graph_time"] == page.step(4)["collective_time"] >= 4e6
        assert "CUDA graphs" in page.parts["collectives"]["reason"]


def test_an_optimizer_inside_backward_leaves_the_loader_and_the_stack_to_the_job(jobs):
    job = jobs["optimizer_inside_backward"]
    assert job.results == [False, False]  # It did step on another thread.
    for page in job.pages:
        assert (page.header["steps"], page.header["batches"]) == (6, 6)
        assert page.step(4)["groups"][0]["bytes"] == 1000


def test_a_blocked_rank_shows_its_oldest_collective_and_not_its_last(jobs):
    group = jobs["progress_of_a_blocked_host"].results[0]
    assert (group["enqueued"], group["completed"], group["pending"]) == (4, 1, 1)
    assert (OPS[group["oldest_op"]], group["oldest_bytes"]) == ("all_reduce", 1_000_000)


def test_each_backend_of_a_group_is_numbered_apart(jobs):
    assert jobs["two_backends"].results
    groups = jobs["two_backends"].pages[0].groups
    assert [(g["name"], g["backend"], g["enqueued"]) for g in groups] == [
        ("0", "nccl", 3),
        ("0:gloo", "gloo", 1),
    ]


def test_a_backend_that_is_wrapped_for_debugging_is_followed_too(jobs):
    assert jobs["wrapped_for_debugging"].results == [None, None]


def test_torch_has_no_operator_that_we_do_not_know(jobs):
    unknown, waits = jobs["unknown_operators"].results[0]
    assert set(unknown) <= {"c10d::check_for_nan"}  # It sends nothing.
    assert [name for name in waits if name.startswith("_c10d")] == ["_c10d_functional::wait_tensor"]


def test_the_parts_of_a_step_are_the_gpus_and_not_the_hosts(jobs):
    for parts in jobs["parts_of_a_step"].results:
        assert [part / sum(parts) for part in parts] == pytest.approx([0.3, 0.6, 0.1], abs=0.05)
