"""What a rule for hangs finds, and how it becomes a verdict."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from gpuvitals.jobs.verdicts.model import MAX_EVIDENCE, Cause, State, Verdict
from gpuvitals.jobs.verdicts.stack_groups import group_stacks
from gpuvitals.jobs.verdicts.state import RankState
from gpuvitals.jobs.verdicts.wording import own_frame

_MAX_XID_LINES = 4


class Blame(NamedTuple):
    reason: str
    cause: Cause
    advice: str
    culprits: Sequence[RankState] = ()
    evidence: tuple[str, ...] = ()
    group: str | None = None
    unseen: tuple[int, ...] = ()  # These are culprits too, though they are out of sight.

    def verdict(
        self, state: State, lead: str, ranks: Sequence[RankState], lost_ratio: float | None
    ) -> Verdict:
        """With no culprit, the stack and the location are those of the first of `ranks`."""
        numbers = (*(rank.rank for rank in self.culprits), *self.unseen)
        shown = self.culprits or (() if self.unseen else ranks)
        stack = shown[0].stack if shown else ()
        xids = list(_xid_evidence(self.culprits or ranks))[:_MAX_XID_LINES]
        return Verdict(
            state,
            lead + self.reason,
            numbers,
            self.cause,
            (*self.evidence[: MAX_EVIDENCE - len(xids)], *xids),
            self.group,
            stack,
            lost_ratio,
            location=own_frame(stack),
            advice=self.advice,
            stacks=group_stacks(ranks, numbers),
        )


def _xid_evidence(ranks: Sequence[RankState]) -> Iterator[str]:
    for rank in ranks:
        for xid in rank.gpu_xids:
            yield f"at about that time, the GPU of rank {rank.rank} logged {xid}"
