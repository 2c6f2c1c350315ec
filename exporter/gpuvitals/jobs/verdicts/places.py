"""The place in the code: where a slow job's time goes, from samples of its ranks' stacks.

Every function and line has a share of a rank's samples, which includes what it calls. That share is
compared with a reference: the peers' for a late rank, and the job's own at its quickest for a
slowdown. Of the places that are above it beyond chance, those count that explain most of the
largest excess, and the innermost of them is named. Code that the reference never runs comes first.

For example, a late rank is in `augment` in 40% of its samples, and its peers never are. The line
that calls `augment` has the same excess, but lies further out. `resize`, which `augment` calls, has
it too, with 60% against 20%, but the peers also run that. So `augment` is named.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from typing import NamedTuple

from msgspec.structs import replace

from gpuvitals.jobs.verdicts import wording
from gpuvitals.jobs.verdicts.model import MAX_EVIDENCE, Verdict
from gpuvitals.jobs.verdicts.profiles import EARLIER, LONG, RECENT, Key
from gpuvitals.jobs.verdicts.state import Frame, Place, Profile, RankState, Tally, any_pipelined
from gpuvitals.probe.formats.profile import is_library

_PROFILED_RANKS = 32  # So many of a job's first ranks serve as the reference.
_PROFILED_CULPRITS = 4
_STANDARD_ERRORS = 3.3
_LIKELY = 2.4  # Enough for the place inside a caller, once there is no doubt about that.
_STILL_NAMED = 0.6  # Hysteresis: a place that is named stays at this part of each threshold.
_PART_OF_EXCESS = 0.6
_HARDLY_EVER = 0.1  # The reference's share, as a part of the rank's own.
_LEAST_SHARE = 0.02
_PART_OF_LOSS = 0.25  # A place that explains less, such as rank 0's logging, is not the reason.
_ENOUGH_SAMPLES = 20
_SETTLED_SAMPLES = 40
_MOSTLY = 0.75
# By state. The others, such as the garbage collector, slow a rank wherever it happens to be.
_CAUSES_WITH_A_PLACE = {
    "straggler": ("compute", "dataloader", "gpu", "cpu", "compile"),
    "slow": ("dataloader", "slowdown", "stage", "compile"),
}


class _Shares(NamedTuple):
    """The samples of some ranks in one window."""

    total: int
    counts: Counter[Key]

    def of(self, key: Key) -> float:
        return self.counts[key] / max(self.total, 1)


class _Finding(NamedTuple):
    place: Place
    share: float
    usual_share: float
    samples: int
    score: float

    @property
    def excess(self) -> float:
        return self.share - self.usual_share


def wanting_profiles(verdict: Verdict, node_ranks: Collection[int]) -> set[int]:
    """The ranks of a node whose profiles the next verdict needs. A healthy job sends none."""
    if verdict.cause not in _CAUSES_WITH_A_PLACE.get(verdict.state, ()):
        return set()
    culprits = set(verdict.ranks[:_PROFILED_CULPRITS]).intersection(node_ranks)
    neighbours = sorted(node_ranks)[:_PROFILED_RANKS] if culprits else ()
    return culprits.union(neighbours, (rank for rank in node_ranks if rank < _PROFILED_RANKS))


def with_place(
    verdict: Verdict, ranks: Sequence[RankState], previous: Verdict | None = None
) -> Verdict:
    """Fills in `location` and adds its evidence, where the samples show a place."""
    if verdict.cause not in _CAUSES_WITH_A_PLACE.get(verdict.state, ()):
        return verdict
    profiles = {rank.rank: rank.profile for rank in ranks if rank.profile and not rank.ended}
    search = _Search(verdict, previous.location if previous else None)
    if verdict.ranks:
        location, evidence = search.late_rank(profiles, any_pipelined(ranks))
    elif verdict.cause == "dataloader":
        location, evidence = search.all_loaders(profiles.values())
    else:
        location, evidence = search.all_ranks(profiles.values())
    if not evidence:
        return verdict
    lines = (*verdict.evidence[: MAX_EVIDENCE - 1], evidence)
    return replace(verdict, location=location, evidence=lines)


_Answer = tuple[Frame | None, str]
_NO_ANSWER: _Answer = (None, "")


class _Search:
    def __init__(self, verdict: Verdict, named: Frame | None) -> None:
        self._verdict, self._named = verdict, named
        self._lost = verdict.lost_ratio or 0.0

    def late_rank(self, profiles: dict[int, Profile], pipelined: bool) -> _Answer:
        verdict = self._verdict
        number = verdict.ranks[0]
        if (own := profiles.get(number)) is None:
            return _NO_ANSWER
        others = sorted(profiles.keys() - verdict.ranks)
        peers, theirs = [profiles[rank] for rank in others], f"on {wording.rank_list(others)}"
        if verdict.cause == "dataloader":
            return self._late_loader(number, own, peers, theirs)
        if verdict.cause == "gpu":  # Whatever else its host does, the GPU is what is slow.
            return _only_waits(f"rank {number}'s host", [own])
        if verdict.cause == "cpu":  # All its work is slower, so only work of its own says more.
            found = self._above([own.thread], [peer.thread for peer in peers])
            is_own = found and _is_unique(found) and not _is_gpu_wait(found)
            return _named(f"rank {number} is", found, theirs) if found and is_own else _NO_ANSWER
        found = None
        if pipelined or not peers:  # Stages run different code, so a change says more.
            found = self._grown([own.thread])
        if found is not None:
            theirs = "earlier in the run"
        else:
            found = self._above([own.thread], [peer.thread for peer in peers])
        if found is None:
            return _only_waits(f"rank {number}'s host", [own] if peers else [])
        if _is_gpu_wait(found):
            return None, _waits_longer(f"rank {number}'s host", found, theirs)
        return _named(f"rank {number} is", found, theirs)

    def _late_loader(self, number: int, own: Profile, peers: list[Profile], theirs: str) -> _Answer:
        if not _has_workers([own]):
            found = self._above([own.loader], [peer.loader for peer in peers])
            return _named(f"rank {number}'s loader is", found, theirs) if found else _NO_ANSWER
        subject = f"rank {number}'s loader workers are"
        if found := self._above([own.workers], [peer.workers for peer in peers]):
            return _named(subject, found, theirs)
        # Workers that keep up are mostly idle, and may have left too few samples to compare with.
        found = self._largest([own.workers])
        return _named(subject, found) if found else _NO_ANSWER

    def all_loaders(self, profiles: Collection[Profile]) -> _Answer:
        if _has_workers(profiles):
            subject, tallies = "the loader workers are", [profile.workers for profile in profiles]
        else:
            subject, tallies = "loading is", [profile.loader for profile in profiles]
        found = self._largest(tallies)
        return _named(subject, found) if found else _NO_ANSWER

    def all_ranks(self, profiles: Collection[Profile]) -> _Answer:
        found = self._grown([profile.thread for profile in profiles])
        if found is None:
            return _only_waits("each host", profiles)
        if _is_gpu_wait(found):
            return None, _waits_longer("each host", found, "earlier in the run")
        return _named("the job is", found, "earlier in the run")

    def _above(self, own: list[Tally], peers: list[Tally]) -> _Finding | None:
        """The long window finds a small difference, which must still be there in the recent one."""
        now, usual = _shares(own, RECENT), _shares(peers, RECENT)
        places = [p for p in _places(own) if self._matters(now.of(_key(p)) - usual.of(_key(p)))]
        return self._best(places, now, usual) or self._best(
            places, _shares(own, LONG), _shares(peers, LONG)
        )

    def _grown(self, tallies: list[Tally]) -> _Finding | None:
        now, usual = _shares(tallies, RECENT), _shares(tallies, EARLIER)
        places = [p for p in _places(tallies) if self._matters(now.of(_key(p)) - usual.of(_key(p)))]
        return self._best(places, now, usual)

    def _largest(self, tallies: list[Tally]) -> _Finding | None:
        """Where the busiest loaders spend most. The reference is a thread that does nothing."""
        most = max(map(_busy_share, tallies), default=0.0)
        tallies = [tally for tally in tallies if _busy_share(tally) >= _PART_OF_EXCESS * most]
        now = _shares(tallies, RECENT)
        places = [place for place in _places(tallies) if self._matters(now.of(_key(place)))]
        for shares in (now, _shares(tallies, LONG)):
            if max(shares.counts.values(), default=0) >= _ENOUGH_SAMPLES:
                return self._best(places, shares, _Shares(shares.total, Counter()))
        return None

    def _matters(self, excess: float) -> bool:
        return excess >= max(_LEAST_SHARE, _PART_OF_LOSS * self._lost)

    def _best(self, places: Iterable[Place], own: _Shares, usual: _Shares) -> _Finding | None:
        findings = []
        for place in places:
            key = _key(place)
            score = _likelihood_ratio(own.counts[key], own.total, usual.counts[key], usual.total)
            findings.append(_Finding(place, own.of(key), usual.of(key), own.total, score))
        certain = [f.excess for f in findings if f.score >= self._slack(f) * _STANDARD_ERRORS**2]
        if not certain:
            return None
        least = _PART_OF_EXCESS * max(certain)
        findings = [
            f for f in findings if f.excess >= self._slack(f) * least and f.score >= _LIKELY**2
        ]
        return min(
            list(filter(_is_unique, findings)) or findings,
            key=lambda f: (round(f.place.depth), self._slack(f), f.place.is_function, -f.excess),
        )

    def _slack(self, finding: _Finding) -> float:
        return _STILL_NAMED if _location(finding.place) == self._named else 1.0


def _key(place: Place) -> Key:
    file, line, function = place.frame
    return file, function, None if place.is_function else line


def _places(tallies: Iterable[Tally]) -> Iterable[Place]:
    """Each once, as the rank with most samples of it describes it. Waiting is no one's fault."""
    every = (place for tally in tallies for place in tally.places)
    by_key = {_key(p): p for p in sorted(every, key=lambda place: place.samples.recent)}
    return [p for p in by_key.values() if 2 * p.waiting_for_others < p.samples.recent]


def _shares(tallies: Iterable[Tally], window: int) -> _Shares:
    total, counts = 0, Counter[Key]()
    for tally in tallies:
        total += tally.samples[window]
        for key, place in {_key(place): place for place in tally.places}.items():
            counts[key] += min(place.samples[window], tally.samples[window])
    return _Shares(total, counts)


def _likelihood_ratio(hits: int, total: int, usual_hits: int, usual_total: int) -> float:
    """The G statistic, which is about the square of a z-score. It is 0 for a smaller share."""
    if hits * usual_total <= usual_hits * total:
        return 0.0

    def log_likelihood(hits: int, total: int) -> float:
        return sum(n * math.log(n / total) for n in (hits, total - hits) if n)

    apart = log_likelihood(hits, total) + log_likelihood(usual_hits, usual_total)
    return 2 * (apart - log_likelihood(hits + usual_hits, total + usual_total))


def _busy_share(tally: Tally) -> float:
    busiest = max((place.samples.recent for place in tally.places), default=0)
    return busiest / max(tally.samples.recent, 1)


def _has_workers(profiles: Collection[Profile]) -> bool:
    """Whether the ranks wait for workers for longer than they load by themselves."""
    loading = max(_shares([p.loader for p in profiles], RECENT).counts.values(), default=0)
    return sum(profile.waiting_for_workers for profile in profiles) > loading


def _is_unique(found: _Finding) -> bool:
    return found.usual_share <= _HARDLY_EVER * found.share


def _is_gpu_wait(found: _Finding) -> bool:
    return 2 * found.place.waiting_for_gpu >= found.place.samples.recent


def _location(place: Place) -> Frame:
    return place.caller if place.caller and is_library(place.frame.file) else place.frame


def _named(subject: str, found: _Finding, theirs: str = "") -> _Answer:
    place = found.place
    caller = f", called from {wording.place(place.caller)}," if place.caller else ""
    against = f", against {found.usual_share:.0%} {theirs}" if theirs else ""
    return _location(place), (
        f"{subject} in {wording.place(place.frame)}{caller} in {found.share:.0%} of "
        f"{found.samples} stack samples{against}"
    )


def _waits_longer(host: str, found: _Finding, theirs: str) -> str:
    return (
        f"{host} waits for its GPU, so no line of code is named: at one call in {found.share:.0%} "
        f"of {found.samples} stack samples, against {found.usual_share:.0%} {theirs}"
    )


def _only_waits(host: str, profiles: Collection[Profile]) -> _Answer:
    samples = sum(profile.thread.samples.recent for profile in profiles)
    waiting = min(sum(profile.waiting_for_gpu for profile in profiles), samples)
    # At first most samples are from before the fault, and a slow host would pass for a waiting one.
    is_settled = any(profile.since_verdict >= _SETTLED_SAMPLES for profile in profiles)
    if not (is_settled and samples and waiting >= _MOSTLY * samples):
        return _NO_ANSWER
    return None, (
        f"{host} waits for its GPU, so no line of code is named: in {waiting / samples:.0%} of "
        f"{samples} stack samples"
    )
