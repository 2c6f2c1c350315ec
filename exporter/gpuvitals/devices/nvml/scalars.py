"""Reads the declared readings of one GPU."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

from gpuvitals.devices.nvml.calls import CallError, DownError, Nvml
from gpuvitals.devices.nvml.messages import OUT_OF_RANGE
from gpuvitals.devices.readings import Reading

_INDEXED = (dict, list, tuple)
# A refused call is tried again now and then, since permissions can change.
_PASSES_BETWEEN_RETRIES = 30


class _Plan(NamedTuple):
    """A reading, laid out for the loop that runs for every value of every sample."""

    key: str
    sources: tuple[tuple[int, Any], ...]  # The number of a call, and the part of its answer.
    factor: float
    # Dividing gives 70.123 for 70123 mW, where multiplying by 0.001 gives 70.12300000000002.
    divisor: int
    lowest: float
    highest: float


class ScalarReader:
    """Reads a set of readings. If they are `vital` and all fail, the GPU counts as down."""

    def __init__(
        self,
        nvml: Nvml,
        readings: Sequence[Reading],
        queries: Mapping[str, Callable[..., Any]] | None = None,
        *,
        vital: bool = False,
    ) -> None:
        self._vital = vital
        # Readings that share a call share its answer.
        calls = list(dict.fromkeys(call[:2] for reading in readings for call in reading.calls))
        self._calls = [
            ((queries or {}).get(name) or partial(nvml.call, name), args) for name, args in calls
        ]
        self._plans = [
            _Plan(
                reading.key,
                tuple((calls.index(call[:2]), call.part) for call in reading.calls),
                max(reading.scale, 1),
                round(1 / reading.scale) if reading.scale < 1 else 0,
                *reading.valid,
            )
            for reading in readings
        ]
        self._refused: list[CallError | None] = [None] * len(calls)
        self._passes = 0

    def read(self, handle: object) -> tuple[dict[str, float], dict[str, str]]:
        """Returns the values by key, and the reason for each key that has none."""
        self._passes += 1
        if self._passes % _PASSES_BETWEEN_RETRIES == 0:
            self._refused = [None] * len(self._calls)
        answers: list[Any] = self._refused.copy()
        values: dict[str, float] = {}
        absent: dict[str, str] = {}
        error_code = None
        for key, sources, factor, divisor, lowest, highest in self._plans:
            for number, part in sources:
                raw = answers[number]
                if raw is None:
                    raw = answers[number] = self._ask(number, handle)
                if part is not None and type(raw) is not CallError:
                    # `getattr` would go through pynvml's slow attribute hook.
                    raw = raw[part] if type(raw) in _INDEXED else object.__getattribute__(raw, part)
                if type(raw) is not CallError or not raw.lasting:
                    break
            if type(raw) is CallError:
                absent[key] = raw.reason
                error_code = error_code if raw.lasting else raw.code
            elif lowest <= (value := raw / divisor if divisor else raw * factor) <= highest:
                values[key] = value
            else:
                absent[key] = OUT_OF_RANGE
        if self._vital and error_code is not None and not values:
            raise DownError(error_code)
        return values, absent

    def _ask(self, number: int, handle: object) -> Any:
        function, args = self._calls[number]
        try:
            return function(handle, *args)
        except CallError as error:
            failure = CallError(error.code)  # Without the frames that the original holds on to.
        if failure.lasting:
            self._refused[number] = failure
        return failure
