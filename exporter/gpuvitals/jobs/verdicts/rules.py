"""The thresholds of the verdicts. benchmarks/accuracy tunes them, and docs/verdicts.md has them."""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class Rules:
    warm_up_steps: int = 3  # never judged
    window_seconds: float = 4.0
    window_steps: int = 8  # the window stretches to hold at least this many
    long_window_steps: int = 256  # for steps too uneven to compare within the short window

    late_share: float = 0.10  # of a step
    late_seconds: float = 0.002
    step_penalty: float = 4  # taken from the number of steps, in the test below
    standard_errors: float = 6.0  # by which a late rank must differ from its peers
    still_late: float = 0.6  # Hysteresis: a straggler is cleared at this share of the threshold.

    slow_share: float = 0.15  # of the job's time, lost to all causes together
    still_slow: float = 0.8  # Hysteresis, as above.
    baseline_seconds: float = 3600.0  # A job is compared with what it was at most so long ago.

    network_share: float = 0.15  # of a step
    network_factor: float = 2.0  # over the usual collective time
    # The network is blamed only if other time grew by under this share of the collectives' growth.
    network_work_grown: float = 0.2

    hang_after: float | None = None  # None follows the job's steps, as below.
    hang_seconds: float = 30.0
    hang_steps: float = 10.0
    hang_longest_pauses: float = 2.0
    hang_seconds_starting: float = 300.0
    hang_seconds_absent: float = 60.0  # for a rank in sight that keeps others from joining
    known_pause_seconds: float = 600.0  # added for the pauses of pauses.py

    settle_seconds: float = 3.0  # within which every node has been sampled and asked again


DEFAULT_RULES = Rules()
