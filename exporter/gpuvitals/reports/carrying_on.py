"""Gives a restarted exporter back what its report knows about a job, and no page does."""

from __future__ import annotations

from contextlib import suppress
from typing import TYPE_CHECKING

from msgspec import MsgspecError, convert, to_builtins

from gpuvitals.jobs.verdicts.model import Loss
from gpuvitals.json_api.report_records import ReportJson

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
