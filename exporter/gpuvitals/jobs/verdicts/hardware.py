"""Adds the hardware to a verdict that the other rules have reached.

Where they blame the network, or find a hang that no rank holds up, the link whose trouble fits in
time is named: one that went down, else one that slowed, else the one with the most errors. Where
they blame a rank, its links and its distance from its GPU are only evidence. Hardware alone never
makes a verdict, because sound jobs run over links that count errors.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from msgspec.structs import replace

from gpuvitals.jobs.verdicts.model import MAX_EVIDENCE, Verdict
from gpuvitals.jobs.verdicts.state import LinkFault, RankState
from gpuvitals.jobs.verdicts.wording import duration

# NCCL retries a dead link for half a minute, and some counters are read only as often.
LEAD_SECONDS = 60.0

_KINDS = ("down", "slow", "errors", "retries", "numa")  # The likeliest cause is first.
_FEWEST_ERRORS = 10  # So few do not slow a job down.
_STANDS_OUT = 3  # All peers of a bad port retry, so one is named only with so many times more.
_MAX_LINES = 4
_POINTER = ": look at the network"


class _Suspect(NamedTuple):
    node: str
    fault: LinkFault

    @property
    def place(self) -> str:
        return f"{self.fault.component} on {self.node}" if self.node else self.fault.component

    @property
    def evidence(self) -> str:
        began, text = self.fault.began_seconds, f"{self.place} {self.fault.what}"
        if self.fault.kind == "numa":
            return text
        if began is None:
            return f"{text}, and was so from the start"
        return f"{text}, beginning {duration(began)} ago"


def weight(fault: LinkFault) -> tuple[bool, int, int]:
    """Sorts the likeliest cause first. A kind from a newer exporter comes last."""
    kind = _KINDS.index(fault.kind) if fault.kind in _KINDS else len(_KINDS)
    return fault.began_seconds is None, kind, -fault.errors


def with_hardware(verdict: Verdict, ranks: Sequence[RankState], world_size: int) -> Verdict:
    stopped = verdict.state in ("hung", "failed")
    if not stopped and verdict.state not in ("straggler", "slow"):
        return verdict
    affected = [rank for rank in ranks if rank.links]
    if not affected:
        return verdict
    several_nodes = len(ranks) < world_size or len({rank.node for rank in ranks}) > 1
    stalled = min(rank.idle_seconds for rank in ranks) if stopped else None
    open_question = not verdict.ranks and (
        verdict.cause == "network" or (stopped and verdict.cause in (None, "unknown"))
    )
    culprits = set(verdict.ranks)
    # A job that has slowed as a whole may have done so for a link, but that is not established.
    all_links = open_question or (verdict.cause == "slowdown" and not culprits)
    found = {
        (rank.node, fault.component, fault.what): _Suspect(rank.node, fault)
        for rank in affected
        for fault in rank.links
        if (several_nodes or not fault.between_nodes)
        and _is_evidence(fault, all_links, rank.rank in culprits, stalled)
    }
    suspects = sorted(found.values(), key=lambda suspect: weight(suspect.fault))
    lines = tuple(suspect.evidence for suspect in suspects[:_MAX_LINES])
    verdict = replace(verdict, evidence=(*verdict.evidence[: MAX_EVIDENCE - len(lines)], *lines))
    cause = _likeliest(suspects, stalled) if open_question else None
    if cause is None:
        return verdict
    return replace(
        verdict,
        summary=f"{verdict.summary.removesuffix(_POINTER)}: {cause.place} {cause.fault.what}",
        cause="network",
        advice=f"Have {cause.place} checked, and leave that node out until it is mended.",
    )


def _is_evidence(
    fault: LinkFault, all_links: bool, of_culprit: bool, stalled: float | None
) -> bool:
    if fault.kind == "numa":
        return of_culprit and stalled is None
    if stalled is None:
        return all_links or of_culprit
    # A dead link can leave any rank behind the others, or make any of them raise first.
    return all_links or (_fits(fault, stalled) and (of_culprit or fault.kind == "down"))


def _fits(fault: LinkFault, stalled: float | None) -> bool:
    """Whether the trouble came at the right time, and is large enough, to be the cause."""
    began = fault.began_seconds
    if began is None or fault.kind not in _KINDS:
        return False
    large = fault.kind in ("down", "slow") or fault.errors >= _FEWEST_ERRORS
    if stalled is None:
        return large and fault.ended_seconds <= LEAD_SECONDS
    if fault.kind == "slow" or began < stalled - LEAD_SECONDS:
        return False
    # A link that had been down for long while the job made progress did not stop it.
    sudden = began <= stalled + LEAD_SECONDS
    return sudden or (large and (fault.kind != "down" or fault.ended_seconds > 0))


def _likeliest(suspects: Sequence[_Suspect], stalled: float | None) -> _Suspect | None:
    fitting = [suspect for suspect in suspects if _fits(suspect.fault, stalled)]
    if not fitting:
        return None
    first = fitting[0]
    rivals = (other.fault.errors for other in fitting if other.place != first.place)
    if first.fault.kind == "retries" and first.fault.errors < _STANDS_OUT * max(rivals, default=0):
        return None
    return first
