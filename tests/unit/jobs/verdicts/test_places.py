"""Which place a verdict names, from samples that are drawn at random from a known mix of stacks."""

import random
from collections import Counter

import pytest
from msgspec import json

from gpuvitals.jobs.verdicts.model import MAX_EVIDENCE, Verdict
from gpuvitals.jobs.verdicts.places import wanting_profiles, with_place
from gpuvitals.jobs.verdicts.profiles import Batch, ProfileTracker, Site
from gpuvitals.jobs.verdicts.state import Frame, GroupState, RankState
from gpuvitals.probe.formats.profile import Activity
from gpuvitals.probe.profiling.schedule import BATCH_SECONDS, SAMPLES_PER_SECOND

SEEDS = range(40)
PER_BATCH = round(SAMPLES_PER_SECOND * BATCH_SECONDS)
LIBRARY = "/venv/site-packages/PIL/Image.py"


def site(*frames, activity=Activity.WORKING):
    """Each frame is `function:line`, innermost first. Those of the library start with a capital."""
    parts = (frame.split(":") for frame in frames)
    return Site(
        activity,
        tuple(Frame(LIBRARY if f.istitle() else "/job/train.py", int(n), f) for f, n in parts),
    )


FORWARD = site("forward:5", "main:20")
AUGMENT = site("augment:11", "main:19")
WAIT = site("main:22", activity=Activity.WAITING_FOR_PEERS)
WAIT_FOR_WORKERS = site("main:18", activity=Activity.WAITING_FOR_WORKERS)
DECODE = site("decode:3", "getitem:8", activity=Activity.LOADING)
CROP = site("crop:6", "getitem:9", activity=Activity.LOADING)
FIRST_ITEM = site("main:21", activity=Activity.WAITING_FOR_GPU)
LAST_ITEM = site("main:25", activity=Activity.WAITING_FOR_GPU)
IDLE = None


class Rank:
    def __init__(self, number, seed=0, **fields):
        self.number, self.fields = number, fields
        self.random = random.Random(f"{seed} {number}")
        self.tracker, self.at, self.steps = ProfileTracker(warm_up_steps=0), 0.0, 0.0

    def runs(self, seconds, mix, workers=None, step=0.2):
        """A mix gives each site's weight."""
        for _ in range(seconds // 2):
            self.at, self.steps = self.at + 2, self.steps + 2 / step
            batches = [self.batch(workers, True) for _ in range(2 if workers else 0)]
            self.tracker.add([self.batch(mix, False), *batches])
        return self

    def batch(self, mix, of_worker):
        counts = Counter(self.random.choices(list(mix), list(mix.values()), k=PER_BATCH))
        del counts[IDLE]
        sites = (tuple(counts), tuple(counts.values()))
        return Batch(self.at, of_worker, int(self.steps), PER_BATCH, *sites)

    def state(self):
        state = RankState(self.number, profile=self.tracker.profile(), **self.fields)
        return json.decode(json.encode(state), type=RankState)  # As from another node.


def placed(verdict, *ranks, previous=None):
    return with_place(verdict, [rank.state() for rank in ranks], previous)


def late(cause="compute", lost=0.3):
    return Verdict("straggler", "", (1,), cause, lost_ratio=lost)


def slow(cause, lost=0.3):
    return Verdict("slow", "", (), cause, lost_ratio=lost)


def names(own, peers, verdict=None, seconds=20):
    """How often each function is named, over all seeds."""
    found = Counter()
    for seed in SEEDS:
        ranks = Rank(0, seed).runs(seconds, peers), Rank(1, seed).runs(seconds, own)
        location = placed(verdict or late(), *ranks).location
        found[location and location.function] += 1
    return found


def test_what_only_the_late_rank_runs_is_named_with_its_line_caller_and_shares():
    ranks = [Rank(n).runs(20, {FORWARD: 1, AUGMENT if n == 1 else WAIT: 1}) for n in range(3)]
    verdict = placed(late(), *ranks)

    share = ranks[1].tracker.profile().thread.places
    hits = next(place.samples.recent for place in share if place.frame.function == "augment")
    assert verdict.location == Frame("/job/train.py", 11, "augment")
    assert verdict.evidence == (
        f"rank 1 is in augment (train.py:11), called from main (train.py:19), in {hits / 80:.0%} "
        "of 80 stack samples, against 0% on ranks 0, 2",
    )


@pytest.mark.parametrize(
    ("own", "peers", "function"),
    [
        pytest.param({FORWARD: 8, AUGMENT: 2}, {FORWARD: 8, WAIT: 2}, "augment", id="small"),
        pytest.param(
            {FORWARD: 4, AUGMENT: 6}, {FORWARD: 4, AUGMENT: 2, WAIT: 4}, "augment", id="on all"
        ),
        pytest.param(
            {site("resize:2", "forward:5"): 6, site("resize:2", "augment:11"): 4},
            {site("resize:2", "forward:5"): 6, WAIT: 4},
            "augment",
            id="through a helper that all use",
        ),
        pytest.param(
            {FORWARD: 12, **{site(f"part{n}:1", f"get_batch:{n}", "main:9"): 1 for n in range(8)}},
            {FORWARD: 12, WAIT: 8},
            "get_batch",
            id="over many lines",
        ),
        pytest.param(
            {site("main:20"): 6, site("main:19"): 4},
            {site("main:20"): 6, WAIT: 4},
            "main",
            id="in the loop itself",
        ),
        pytest.param(
            {FORWARD: 6, site("Convert:900", "Open:80", "augment:11", "main:19"): 4},
            {FORWARD: 6, WAIT: 4},
            "augment",
            id="inside a library",
        ),
    ],
)
def test_the_right_function_is_named_nine_times_in_ten(own, peers, function):
    assert names(own, peers)[function] >= 0.9 * len(SEEDS)


def test_a_small_difference_in_common_code_is_found_over_two_minutes():
    own, peers = {FORWARD: 55, AUGMENT: 45}, {FORWARD: 55, AUGMENT: 30, WAIT: 15}
    assert names(own, peers, late(lost=0.15), 120)["augment"] >= 0.8 * len(SEEDS)


def test_ranks_that_do_the_same_get_no_place():
    mix = {site(f"layer{n}:{n}", "forward:5", "main:20"): n for n in range(1, 12)}
    assert names(mix, mix, late(lost=0.1), 120)[None] >= len(SEEDS) - 1


def test_work_that_explains_little_of_the_loss_is_not_blamed():
    own, peers = {LAST_ITEM: 95, site("log:1", "main:30"): 5}, {LAST_ITEM: 1}
    assert names(own, peers, late(lost=0.5), 120) == {None: len(SEEDS)}


def test_a_late_rank_that_waits_in_another_collective_is_not_blamed_for_that():
    other = site("reduce:2", "main:17", activity=Activity.WAITING_FOR_PEERS)
    assert names({FORWARD: 1, other: 1}, {FORWARD: 1, WAIT: 1}) == {None: len(SEEDS)}


def test_a_rank_that_is_short_of_cpu_gets_a_place_only_for_work_that_its_peers_do_not_do():
    peers = {FORWARD: 3, WAIT: 7}
    assert names({FORWARD: 1}, peers, late("cpu")) == {None: len(SEEDS)}
    assert names({FORWARD: 3, AUGMENT: 7}, peers, late("cpu")) == {"augment": len(SEEDS)}


def test_a_pause_that_is_over_is_not_blamed():
    own = Rank(1).runs(60, {site("evaluate:1"): 1}).runs(30, {FORWARD: 1})
    assert placed(late(), Rank(0).runs(90, {FORWARD: 1}), own).location is None


def test_the_place_follows_a_fault_that_moves():
    own = Rank(1).runs(100, {FORWARD: 1, AUGMENT: 1}).runs(20, {FORWARD: 1, site("log:1"): 1})
    peer = Rank(0).runs(120, {FORWARD: 1, WAIT: 1})
    previous = Verdict(location=AUGMENT.frames[0])
    assert placed(late(), peer, own, previous=previous).location.function == "log"


def test_of_two_like_places_the_one_that_is_named_seldom_changes():
    own, peer, changes, verdict = Rank(1), Rank(0), 0, None
    for _ in range(100):
        own.runs(2, {FORWARD: 1, site("augment:11"): 1, site("log:1"): 1})
        peer.runs(2, {FORWARD: 1, WAIT: 2})
        before, verdict = verdict, placed(late(), peer, own, previous=verdict)
        changes += bool(before and before.location and before.location != verdict.location)
    assert verdict.location
    assert changes <= 4


def test_where_steps_are_long_a_fault_on_one_in_five_stays_named_between_its_turns():
    own = Rank(1).runs(20, {AUGMENT: 1}, step=20).runs(40, {FORWARD: 1}, step=10)
    peer = Rank(0).runs(20, {WAIT: 1}, step=20).runs(40, {FORWARD: 1}, step=10)
    assert placed(late(), peer, own).location.function == "augment"


@pytest.mark.parametrize(
    ("own", "cause"),
    [
        pytest.param({LAST_ITEM: 1}, "compute", id="at the same call as its peers"),
        pytest.param({FIRST_ITEM: 1, LAST_ITEM: 1}, "compute", id="at an earlier call"),
        pytest.param({LAST_ITEM: 6, AUGMENT: 1}, "gpu", id="throttled"),
    ],
)
def test_a_host_that_waits_for_its_gpu_is_said_to_and_gets_no_line(own, cause):
    ranks = Rank(0), Rank(1)
    for _ in range(10):
        verdict = placed(late(cause), ranks[0].runs(2, {LAST_ITEM: 1}), ranks[1].runs(2, own))
    assert verdict.location is None
    assert "rank 1's host waits for its GPU" in verdict.evidence[0]


def test_a_host_that_has_just_become_slow_is_not_said_to_wait_for_its_gpu():
    for seed in SEEDS:
        peer, own = (Rank(n, seed).runs(30, {LAST_ITEM: 1}) for n in range(2))
        for _ in range(8):
            own.runs(2, {LAST_ITEM: 6, AUGMENT: 4})
            verdict = placed(late(), peer.runs(2, {LAST_ITEM: 1}), own)
            assert "waits for its GPU" not in "".join(verdict.evidence)


@pytest.mark.parametrize("peers", [{DECODE: 1, CROP: 1, IDLE: 8}, None])
def test_a_late_loader_is_looked_for_in_its_workers(peers):
    own = Rank(1).runs(10, {FORWARD: 1, WAIT_FOR_WORKERS: 1}, {DECODE: 9, CROP: 1})
    verdict = placed(late("dataloader"), Rank(0).runs(10, {FORWARD: 1, WAIT: 1}, peers), own)
    assert verdict.location.function == "decode"
    assert verdict.evidence[0].startswith("rank 1's loader workers are in decode (train.py:3)")


@pytest.mark.parametrize(
    ("thread", "workers"),
    [
        ({FORWARD: 1, WAIT_FOR_WORKERS: 1}, {DECODE: 9, CROP: 1}),
        ({FORWARD: 20, DECODE: 9, CROP: 1}, None),
    ],
)
def test_starved_ranks_get_the_place_where_their_loaders_spend_most(thread, workers):
    ranks = [Rank(n).runs(20, thread, workers) for n in range(2)]
    assert placed(slow("dataloader"), *ranks).location.function == "decode"


def test_loaders_that_keep_up_do_not_hide_where_the_slow_one_is():
    own, peers = {FORWARD: 7, DECODE: 3, CROP: 0.5}, {FORWARD: 7, WAIT: 3, CROP: 1}
    found = Counter()
    for seed in SEEDS:
        ranks = [Rank(n, seed).runs(30, peers if n else own) for n in range(8)]
        location = placed(slow("dataloader"), *ranks).location
        found[location and location.function] += 1
    assert found["decode"] >= 0.9 * len(SEEDS)


def test_a_slowdown_gets_the_function_whose_share_grew_however_long_ago():
    ranks = [Rank(n).runs(30, {FORWARD: 9, AUGMENT: 1}) for n in range(2)]
    for seconds in (10, 300):
        for rank in ranks:
            rank.runs(seconds, {FORWARD: 9, AUGMENT: 6}, step=0.3)
        verdict = placed(slow("slowdown"), *ranks)
        assert verdict.location.function == "augment"
        assert verdict.evidence[0].endswith("earlier in the run")


def test_a_slowdown_of_everything_alike_gets_no_place():
    mix = {FORWARD: 2, AUGMENT: 1}
    ranks = [Rank(n).runs(30, mix).runs(30, mix, step=0.3) for n in range(2)]
    assert placed(slow("slowdown"), *ranks) == slow("slowdown")


def test_a_pipeline_stage_is_compared_with_its_own_past_and_not_with_other_code():
    stage = {"groups": (GroupState("0", 2, 0, transfers=9),)}
    head = site("head:1", "main:20")
    own = Rank(1, **stage).runs(30, {head: 6, WAIT: 4}).runs(20, {head: 6, AUGMENT: 4}, step=0.3)
    first = Rank(0, **stage).runs(50, {FORWARD: 1, WAIT: 1})
    assert placed(late(), first, own).location.function == "augment"


def test_other_verdicts_and_ranks_with_no_samples_are_left_alone():
    ranks = Rank(0).runs(20, {WAIT: 1}), Rank(1).runs(20, {AUGMENT: 1})
    for verdict in (slow("cpu"), late("gc"), Verdict("hung", ranks=(1,)), Verdict("healthy")):
        assert placed(verdict, *ranks) == verdict
    assert placed(late(), ranks[0], Rank(1)) == late()


def test_the_evidence_stays_within_what_a_peer_accepts():
    full = Verdict("straggler", "", (1,), "compute", ("line",) * MAX_EVIDENCE)
    verdict = placed(full, Rank(0).runs(20, {WAIT: 1}), Rank(1).runs(20, {AUGMENT: 1}))
    assert (len(verdict.evidence), "augment" in verdict.evidence[-1]) == (MAX_EVIDENCE, True)


def test_of_a_large_job_only_the_culprits_node_and_the_first_send_profiles_and_only_when_slow():
    nodes = [range(first, first + 8) for first in range(0, 16384, 8)]

    def senders(verdict):
        return sorted(rank for node in nodes for rank in wanting_profiles(verdict, node))

    assert senders(Verdict("healthy")) == []
    assert senders(slow("dataloader")) == list(range(32))
    assert senders(Verdict("straggler", "", (9001,), "compute")) == [*range(32), *range(9000, 9008)]
