"""The verdicts that a job has had, as periods."""

from __future__ import annotations

from collections.abc import Sequence

from msgspec.structs import replace

from gpuvitals.json_api.job_records import VerdictJson
from gpuvitals.json_api.report_records import PeriodJson

MAX_PERIODS = 200
END_STATES = ("failed", "finished", "cancelled")
FAULT_STATES = ("straggler", "slow", "hung", "failed")
_FIRST_PERIODS = 20  # These always stay, since how the trouble began matters as much as its end.


class Timeline:
    def __init__(self, periods: Sequence[PeriodJson] = (), omitted: int = 0) -> None:
        self.periods, self.omitted = list(periods), omitted

    def note(self, verdict: VerdictJson, attempt: int, at_ms: int, continuous: bool) -> bool:
        """Returns whether a period began. Unless `continuous`, nobody watched since the last."""
        last = self.periods[-1] if self.periods else None
        if last:
            at_ms = max(at_ms, last.until_unix_ms)  # The wall clock can be set back.
        if last and last.attempt == attempt and _kind(last.verdict) == _kind(verdict):
            is_over = verdict.state in END_STATES
            if continuous or is_over:
                is_worst = is_over or (verdict.lost_ratio or 0) >= (last.verdict.lost_ratio or 0)
                self.periods[-1] = replace(
                    last,
                    until_unix_ms=last.until_unix_ms if is_over else at_ms,
                    verdict=verdict if is_worst else last.verdict,
                )
                return False
        if last and continuous and last.verdict.state not in END_STATES:
            self.periods[-1] = replace(last, until_unix_ms=at_ms)
        self.periods.append(PeriodJson(at_ms, at_ms, verdict, attempt))
        if len(self.periods) > MAX_PERIODS:
            del self.periods[_FIRST_PERIODS]
            self.omitted += 1
        return True


def _kind(verdict: VerdictJson) -> tuple[object, ...]:
    return verdict.state, verdict.cause, set(verdict.ranks)
