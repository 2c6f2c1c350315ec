"""Gives a restarted exporter back what its report knows about a job, and no page does."""

from __future__ import annotations

from contextlib import suppress
from typing import TYPE_CHECKING, Any

from msgspec import MsgspecError, convert, to_builtins

from gpuvitals.jobs.verdicts.model import Loss, Verdict
from gpuvitals.jobs.verdicts.state import Frame
from gpuvitals.json_api.report_records import ReportJson
from gpuvitals.reports.timeline import END_STATES

if TYPE_CHECKING:
    from gpuvitals.jobs.peers.watch import JobWatch


def carry_on(watch: JobWatch, earlier: ReportJson) -> None:
    losses = []
    for loss in earlier.losses:
        with suppress(MsgspecError):  # Its cause is one that only a newer release knows.
            losses.append(convert(loss, Loss, from_attributes=True))
    watch.carry_on_losses(losses)
    if earlier.time_seconds:
        watch.carry_on_times(to_builtins(earlier.time_seconds))
    with suppress(MsgspecError):
        verdict = convert(_as_in_verdicts(to_builtins(earlier.verdict)), Verdict)
        watch.carry_on_verdict(verdict, verdict.state in END_STATES and not earlier.running)


def _as_in_verdicts(value: Any) -> Any:
    """There a frame is a tuple, and text that is absent is empty instead of null."""
    if isinstance(value, list | tuple):
        return [_as_in_verdicts(item) for item in value]
    if not isinstance(value, dict):
        return value
    if tuple(value) == Frame._fields:
        return list(value.values())
    return {key: _as_in_verdicts(item) for key, item in value.items() if item is not None}
