"""A job that stands still because all of it was stopped, as by `scontrol suspend` or Ctrl-Z."""

from __future__ import annotations

from collections.abc import Sequence

from gpuvitals.jobs.verdicts.model import Verdict
from gpuvitals.jobs.verdicts.rules import Rules
from gpuvitals.jobs.verdicts.state import RankState
from gpuvitals.jobs.verdicts.wording import duration

_ADVICE = "Resume it with `scontrol resume`, `fg` or SIGCONT. It holds its GPUs' memory meanwhile."


def suspension(live: Sequence[RankState], rules: Rules) -> Verdict | None:
    """Nodes are resumed and sampled one after another, so some ranks may already be running."""
    stopped = [rank for rank in live if rank.life == "stopped"]
    resuming = [
        rank
        for rank in live
        if rank.resumed_seconds is not None and rank.resumed_seconds < rules.settle_seconds
    ]
    if not stopped or len(stopped) + len(resuming) < len(live):
        return None
    since = duration(min(rank.heartbeat_seconds for rank in stopped))
    summary = f"suspended for {since}: every rank is stopped by a signal or a frozen cgroup"
    return Verdict("suspended", summary, advice=_ADVICE)
