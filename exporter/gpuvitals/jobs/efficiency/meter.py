"""Works out a job's figures at each sample, from the running totals of its ranks."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from statistics import fmean

from msgspec.structs import astuple

from gpuvitals.jobs.efficiency.model import Efficiency, StepParts
from gpuvitals.jobs.efficiency.summary import (
    PARTS,
    REPLICAS,
    UNITS,
    distinct,
    seconds_since_first_step,
)
from gpuvitals.jobs.efficiency.time_account import TimeAccount
from gpuvitals.jobs.verdicts.state import RankState
from gpuvitals.jobs.window import Window

# A job that is older than this at first sight may have a report, which takes a moment to read.
_NEW_JOB_SECONDS = 30.0
_REPORT_SECONDS = 5.0
_MOST_RATE = 1e30

Totals = Mapping[str, float]


class EfficiencyMeter:
    """Rates and shares cover the window while the job runs, and its whole life once it ends."""

    def __init__(self, window_seconds: float) -> None:
        self.account = TimeAccount()
        self._window_seconds = window_seconds
        self._window: Window[Totals] | None = None
        self._at_start: Totals = {}
        self._final_from: float | None = None
        self._tensor = {"tensor_active": 0.0, "tensor_watched": 0.0}  # In seconds.
        self._updated_at: float | None = None

    def update(
        self, ranks: Sequence[RankState], world_size: int, state: str, now: float
    ) -> Efficiency:
        times = self.account.update(ranks, state)
        wall = sum(astuple(times)) if times else 0.0
        if self._final_from is None:
            self._final_from = now + _REPORT_SECONDS * (wall > _NEW_JOB_SECONDS)
        steps = max((rank.steps for rank in ranks), default=0)
        is_whole, has_ended = len(ranks) >= world_size, all(rank.ended for rank in ranks)
        tensor = _tensor_active(ranks) if is_whole and not has_ended else None
        self._add_tensor(tensor, now)
        grown = self._grown(ranks, is_whole, steps, has_ended, now) if steps else {}
        if (has_ended or tensor is not None) and grown.get("tensor_watched"):
            tensor = min(grown["tensor_active"] / grown["tensor_watched"], 1.0)
        return Efficiency(
            time_seconds=times,
            goodput_ratio=times.training / wall if times and steps and wall else None,
            step_parts=_step_parts(grown),
            samples_per_second=_rate(grown, "samples"),
            tokens_per_second=_rate(grown, "tokens"),
            tensor_active_ratio=tensor,
            provisional=now < self._final_from,
        )

    def _add_tensor(self, ratio: float | None, now: float) -> None:
        if ratio is not None and self._updated_at is not None:
            self._tensor["tensor_active"] += ratio * (now - self._updated_at)
            self._tensor["tensor_watched"] += now - self._updated_at
        self._updated_at = now

    def _grown(
        self, ranks: Sequence[RankState], is_whole: bool, steps: int, has_ended: bool, now: float
    ) -> Totals:
        totals = {**_totals(ranks, is_whole), **self._tensor}
        if self._window is None:
            # The first step's samples were trained on during start-up.
            first = {unit: totals[unit] / steps for unit in UNITS if unit in totals}
            self._at_start = {**dict.fromkeys(("seconds", *PARTS), 0.0), **first, **self._tensor}
            self._window = Window(self._window_seconds, now - totals["seconds"], self._at_start)
        before = self._window.advance(now, totals)
        if has_ended:
            before = self._at_start
        # A total that was not known at the window's start has no growth to show.
        known = (before.keys() | (UNITS if before is self._at_start else ())) & totals.keys()
        grown = {key: totals[key] - before.get(key, 0.0) for key in known}
        return {key: value for key, value in grown.items() if value >= 0}


def _totals(ranks: Sequence[RankState], is_whole: bool) -> dict[str, float]:
    """The mean rank's seconds, and the whole job's samples and tokens."""

    signals = distinct(ranks)

    def mean_and_count(key: str) -> tuple[float, int]:
        found = [(each[key] * count, count) for each, count in signals if key in each]
        reporting = sum(count for _, count in found)
        return sum(total for total, _ in found) / max(reporting, 1), reporting

    parts = {part: mean_and_count(f"{part}_seconds") for part in PARTS}
    totals = {part: mean for part, (mean, reporting) in parts.items() if reporting}
    totals["seconds"] = max(seconds_since_first_step(each) for each, _ in signals)
    # Ranks that split a model share their batches, so theirs cannot simply be added up.
    replicas = {1.0} if len(ranks) == 1 else {s[REPLICAS] for s, _ in signals if REPLICAS in s}
    for unit in UNITS:
        mean, reporting = mean_and_count(unit)
        if is_whole and len(replicas) == 1 and reporting == len(ranks):
            totals[unit] = mean * min(replicas)
    return totals


def _tensor_active(ranks: Sequence[RankState]) -> float | None:
    by_gpu = {rank.gpu_uuid: rank.gpu_tensor_ratio for rank in ranks if not rank.ended}
    known = [ratio for ratio in by_gpu.values() if ratio is not None]
    return fmean(known) if known and len(known) == len(by_gpu) else None


def _step_parts(grown: Totals) -> StepParts | None:
    parts = {part: grown[part] for part in PARTS if part in grown}
    whole = sum(parts.values())
    return StepParts(**{part: value / whole for part, value in parts.items()}) if whole else None


def _rate(grown: Totals, unit: str) -> float | None:
    if unit in grown and grown.get("seconds"):
        return min(grown[unit] / grown["seconds"], _MOST_RATE)
    return None
