"""The figures of one job. The record travels between exporters, so its fields have bounds."""

from __future__ import annotations

from typing import Annotated

from msgspec import Meta, Struct

from gpuvitals.jobs.verdicts.state import Seconds

Share = Annotated[float, Meta(ge=0, le=1)]
Rate = Annotated[float, Meta(ge=0, le=1e30)]


class TimeSeconds(Struct, frozen=True):
    """The job's wall time by activity, from `import torch` on."""

    startup: Seconds = 0.0
    training: Seconds = 0.0
    evaluation: Seconds = 0.0
    checkpoint: Seconds = 0.0
    compile: Seconds = 0.0
    hung: Seconds = 0.0
    suspended: Seconds = 0.0


class StepParts(Struct, frozen=True):
    """Shares of the time in these three, each with the collectives that it waits for."""

    forward: Share | None = None
    backward: Share | None = None
    optimizer: Share | None = None


class Efficiency(Struct, frozen=True):
    """A figure that cannot be known is None."""

    time_seconds: TimeSeconds | None = None
    goodput_ratio: Share | None = None
    step_parts: StepParts | None = None
    samples_per_second: Rate | None = None
    tokens_per_second: Rate | None = None
    tensor_active_ratio: Share | None = None
    provisional: bool = False  # An earlier report may still lower some of `time_seconds`.
