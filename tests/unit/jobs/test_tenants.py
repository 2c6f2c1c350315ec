"""No user's pages can hide, evict or falsify what belongs to another."""

import os
import pwd
import threading

import pytest

from gpuvitals.collectors.scrape import Scraper, enabled_collectors
from gpuvitals.devices.model import AVAILABLE, Device, Driver, Process
from gpuvitals.jobs.pages import registry
from gpuvitals.probe.formats import layout
from gpuvitals.probe.formats.layout import Device as Memory
from gpuvitals.probe.formats.roster import MAX_RANKS
from gpuvitals.sampling.snapshot import Snapshot
from gpuvitals.workloads.model import Owner
from tests.support.exporter import Metrics
from tests.support.tools import require_root
from tests.support.waiting import eventually

GREEDY, MODEST = 12345, 12346
NO_SUCH_PID = 2**22


def rank_of(uid, bench, **options):
    require_root()
    rank = bench.rank(**options)
    os.chown(rank.path, uid, uid)
    return rank


def fill(rank, groups=layout.MAX_GROUPS, series=layout.MAX_SERIES - 2, durations=(10**6,)):
    for group in range(1, groups):
        rank.page.add_group(str(group), [0, 1], "nccl")
    for number in range(series):
        for nanoseconds in durations:
            histogram = rank.page.collective_series(number % groups, f"op{number}")
            histogram.record_transfer(nanoseconds, 1)
    return rank


def job_ids(training):
    return [job.job_id for job in training.jobs]


def scrape(bench, training):
    snapshot = Snapshot(1.0, False, Driver(AVAILABLE), training=training)
    scraper = Scraper(bench.settings, enabled_collectors(bench.settings))
    return Metrics(scraper.render(snapshot, openmetrics=False).decode())


@pytest.mark.parametrize(
    ("uid", "listed", "total", "counts"),
    [
        (MODEST, [os.getpid()], 80, True),
        (MODEST, [os.getpid()], 81, False),
        (GREEDY, [], 80, False),
        (GREEDY, [1], 80, False),
        (GREEDY, None, 80, False),
        (GREEDY, [NO_SUCH_PID], 80, False),
        (0, [], 80, False),
        (0, [1], 80, False),
        (0, None, 80, True),
        (0, [NO_SUCH_PID], 80, True),
    ],
)
def test_free_memory_counts_only_from_a_process_on_that_gpu(bench, uid, listed, total, counts):
    page = rank_of(uid, bench).page
    row = page.devices[page.add_device("GPU-a", 0)]
    row[Memory.CUDA_FREE], row[Memory.CUDA_TOTAL] = 20, total
    row[Memory.CUDA_READ_AT_UNIX] = round(bench.clock().unix * 1e9)
    processes = None if listed is None else tuple(Process(pid, 1, 1) for pid in listed)
    bench.devices = [Device(0, "GPU-a", readings={"nvml_total_bytes": 80}, processes=processes)]

    assert list(bench.sample().cuda_memory) == ["GPU-a"] * counts


def test_the_user_with_the_most_pages_makes_room_and_gets_it_back(bench, monkeypatch):
    monkeypatch.setattr(registry, "MAX_PAGES", 4)
    bench.restart()
    greedy = []
    for number in range(4):
        greedy.append(rank_of(GREEDY, bench, job_id=f"greedy-{number}"))
        bench.sample()
    modest = [rank_of(MODEST, bench, job_id="modest", rank=n, world_size=2) for n in range(2)]

    for _ in range(3):
        training = bench.sample(registry.RETRY_AFTER)
        assert job_ids(training) == ["greedy-0", "greedy-1", "modest"]
        assert len(training.jobs[-1].ranks) == 2
    metrics = scrape(bench, training)
    assert metrics.value("gpuvitals_probe_pages_skipped_total", reason="limit") == 2
    assert metrics.value("gpuvitals_probe_pages_omitted", tenant=GREEDY) == 2

    for rank in modest:
        rank.finish()
    for rank in greedy[2:]:
        rank.lock_again()
    bench.sample(bench.settings.job_retention + 1)
    training = bench.sample(registry.RETRY_AFTER)
    assert (len(training.jobs), training.pages_omitted) == (4, {})


def test_many_short_jobs_do_not_evict_another_users_failure(bench, monkeypatch):
    monkeypatch.setattr(registry, "MAX_PAGES", 4)
    bench.restart()
    rank_of(MODEST, bench, job_id="failed").finish(1)
    for number in range(6):
        bench.sample()
        rank_of(GREEDY, bench, job_id=f"short-{number}").finish()

    assert job_ids(bench.sample()) == ["failed", "short-3", "short-4", "short-5"]


def test_pods_that_all_run_as_root_are_told_apart_by_namespace(bench, monkeypatch):
    monkeypatch.setattr(registry, "MAX_PAGES", 3)
    bench.restart()
    for number, namespace in enumerate(["greedy"] * 3 + ["modest"]):
        bench.owner_of = lambda _, namespace=namespace: Owner(namespace, "pod")
        bench.rank(job_id=f"{namespace}-{number}")
        training = bench.sample()

    assert job_ids(training) == ["greedy-0", "greedy-1", "modest-3"]


def test_a_flood_of_files_does_not_use_up_another_users_turn(bench, monkeypatch):
    monkeypatch.setattr(registry, "MAX_OPENS_PER_SAMPLE", 2)
    rank_of(MODEST, bench, job_id="modest")
    for _ in range(20):
        rank_of(GREEDY, bench, job_id="greedy")

    assert "modest" in job_ids(bench.sample())


def test_a_sample_that_is_short_of_time_opens_only_a_few_pages_of_each_user(bench):
    bench.restart(sample_timeout=0)
    rank_of(MODEST, bench, job_id="modest")
    for number in range(60):
        rank_of(GREEDY, bench, job_id=f"greedy-{number}")

    first = job_ids(bench.sample())
    assert "modest" in first
    assert len(first) < 40
    assert [len(bench.sample().jobs) for _ in range(6)][-1] == 61


def test_claims_to_many_ranks_do_not_keep_another_users_job_from_being_judged(bench):
    for number in range(8):
        rank_of(GREEDY, bench, job_id=f"greedy-{number}", world_size=MAX_RANKS // 8)
    rank_of(MODEST, bench, job_id="modest", world_size=MAX_RANKS // 4)

    jobs = bench.sample().jobs
    unjudged = [job.job_id for job in jobs if job.view.verdict.summary.startswith("not judged")]
    assert unjudged == ["greedy-6", "greedy-7"]


@pytest.mark.parametrize("copy_is_older", [False, True])
def test_a_copied_job_id_hides_nothing_even_across_a_restart(bench, copy_is_older):
    copy = rank_of(GREEDY, bench, job_id="other") if copy_is_older else None
    bench.sample()
    original = rank_of(MODEST, bench, job_id="job")
    bench.sample()
    copy = copy or rank_of(GREEDY, bench, job_id="other")
    copy.page.write_note(layout.RENDEZVOUS, {"job_id": "job", "attempt": 9})

    def users():
        return {job.job_id: job.ranks[0].uid for job in bench.sample().jobs}

    assert users() == {"job": MODEST, f"job@{GREEDY}": GREEDY}
    original.finish(1)
    assert users() == {"job": MODEST, f"job@{GREEDY}": GREEDY}
    bench.restart()
    assert sorted(users().values()) == [GREEDY, MODEST]


def test_pages_at_their_limits_stay_within_the_nodes_series(bench, monkeypatch):
    monkeypatch.setattr(registry, "MAX_SERIES", 3000)
    bench.restart()
    idle = len(scrape(bench, bench.sample()).samples)
    greedy = [rank_of(GREEDY, bench, job_id=f"greedy-{number}") for number in range(4)]
    rank_of(MODEST, bench, job_id="modest").step(times=3)
    assert len(bench.sample().jobs) == 5
    for rank in greedy:  # They grow only after they have been let in.
        fill(rank, groups=8, series=40).step(times=3)

    training = bench.sample()
    metrics = scrape(bench, training)

    assert 1500 < len(metrics.samples) - idle <= training.series <= 3000
    assert metrics.select("gpuvitals_rank_step_seconds_count", job_id="modest")
    assert metrics.value("gpuvitals_probe_pages_skipped_total", reason="limit") == 2


def test_wide_histograms_stay_within_the_nodes_memory(bench, monkeypatch):
    monkeypatch.setattr(registry, "MAX_BYTES", 4 << 20)
    bench.restart()
    rank_of(MODEST, bench, job_id="modest")
    for name, durations in (("narrow", (10**6,)), ("wide", (100, 10**13))):
        fill(rank_of(GREEDY, bench, job_id=name), groups=1, series=60, durations=durations)
        training = bench.sample()

    assert job_ids(training) == ["modest", "narrow"]


def test_a_slow_user_directory_delays_no_sample_and_the_name_comes_later(bench, monkeypatch):
    answer, asked_on = threading.Event(), []

    def getpwuid(uid):
        asked_on.append(threading.current_thread())
        if asked_on[-1] is not threading.main_thread():
            answer.wait(30)
        return pwd.struct_passwd(("ada", "", uid, uid, "", "", ""))

    monkeypatch.setattr(pwd, "getpwuid", getpwuid)
    rank_of(MODEST, bench).finish()

    assert bench.only_rank().owner.user == str(MODEST)
    answer.set()
    eventually(lambda: bench.only_rank(0).owner.user == "ada")
    assert threading.main_thread() not in asked_on
