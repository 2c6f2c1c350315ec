"""The state, errors and traffic of each NVLink, in one call for the states and one for the rest."""

import marshal
import time
from collections.abc import Iterable, Mapping, Sequence
from functools import cache

from gpuvitals.devices.nvml.calls import UNSUPPORTED, CallError, Nvml
from gpuvitals.devices.nvml.fields import NVLINK_TRAFFIC_KIB, read_every_field, read_fields
from gpuvitals.devices.readings import field_ids
from gpuvitals.devices.readings.links import LARGEST_ERROR_COUNT, NVLINK_ERROR_FIELDS

MAX_LINKS = 64
_ERROR_IDS = [each for ids in NVLINK_ERROR_FIELDS.values() for each in ids]
# Up to Ampere, each of the 12 links has an id of its own for these kinds, in two runs of six.
_RUNS = {
    kind: [getattr(field_ids, f"NVLINK_{kind.upper()}_ERROR_COUNT_L{first}") for first in (0, 6)]
    for kind in ("crc_flit", "crc_data", "replay", "recovery")
}
_RUN_LENGTH = 6

_Request = tuple[int, int]  # A field id and its scope.
_Answers = Mapping[_Request, float | CallError]


class NvlinkReader:
    """Answers the queries for the totals, and keeps what it saw of each link for `report`."""

    def __init__(self, nvml: Nvml) -> None:
        self._nvml = nvml
        self._links: range | None = None
        self._up: dict[int, bool] = {}
        self._errors: dict[int, dict[str, float]] = {}
        self._rates: dict[int, dict[str, float]] = {}
        self._supported: list[_Request] | None = None  # The counters that this board has.
        self._last: tuple[float, _Answers] = (0.0, {})
        self._report: bytes | None = None

    def report(self) -> bytes:
        if self._report is None:
            links = [
                (link, up, self._errors.get(link, {}), self._rates.get(link, {}))
                for link, up in self._up.items()
            ]
            self._report = marshal.dumps(links)
        return self._report

    def states(self, handle: object) -> dict[str, int]:
        """Counts the links that are up and down. One that sleeps to save power is up."""
        before, self._up, self._report = self._up, {}, None
        links = self._links_of(handle)
        states = read_fields(self._nvml, handle, [(field_ids.NVLINK_GET_STATE, n) for n in links])
        if all(isinstance(state, CallError) and state.lasting for state in states):
            states = [self._state_by_call(handle, link) for link in links]
        up = len(answered := _answered(states)) - answered.count(0)
        self._up = {n: bool(s) for n, s in enumerate(states) if not isinstance(s, CallError)}
        if self._up != before:
            self._supported = None  # A link that has come up may have counters now.
        return {"up": up, "down": len(answered) - up}

    def counters(self, handle: object) -> dict[int, float | CallError]:
        """Returns the sum over all links of each error counter, by its field id."""
        self._errors, self._rates, self._report = {}, {}, None
        links = self._links_of(handle)
        requests = _every_request(links) if self._supported is None else self._supported
        values = read_fields(self._nvml, handle, requests) if requests else []
        answers, now = dict(zip(requests, values, strict=True)), time.monotonic()
        self._supported = [
            request
            for request, value in answers.items()
            if not (isinstance(value, CallError) and value.lasting)
        ] or None
        self._errors = {link: _errors_of(link, answers) for link in links}
        self._rates = {link: self._rates_of(link, answers, now) for link in links}
        self._last = now, {k: v for k, v in answers.items() if k[0] in NVLINK_TRAFFIC_KIB}
        return {each: _total(answers.get((each, n)) for n in links) for each in _ERROR_IDS}

    def _links_of(self, handle: object) -> range:
        if self._links is None:
            (count,) = read_every_field(self._nvml, handle, [(field_ids.NVLINK_LINK_COUNT, 0)])
            if not 0 < count <= MAX_LINKS:
                raise CallError(UNSUPPORTED)
            self._links = range(int(count))
        return self._links

    def _state_by_call(self, handle: object, link: int) -> float | CallError:
        try:
            return int(self._nvml.call("nvmlDeviceGetNvLinkState", handle, link))
        except CallError as error:
            return CallError(error.code)

    def _rates_of(self, link: int, answers: _Answers, now: float) -> dict[str, float]:
        then, earlier = self._last
        rates = {}
        for direction, field_id in zip(("tx", "rx"), NVLINK_TRAFFIC_KIB, strict=True):
            new, old = (_count(each.get((field_id, link))) for each in (answers, earlier))
            if new is not None and old is not None and new >= old:
                rates[direction] = float(round((new - old) * 1024 / (now - then)))
        return rates


@cache  # So that all GPUs share the requests that they keep.
def _requests_for(kind: str, link: int) -> Sequence[_Request]:
    """Returns the fields that may count this kind of error on this link, the best first."""
    requests = [(field_id, link) for field_id in NVLINK_ERROR_FIELDS[kind]]
    run, place = divmod(link, _RUN_LENGTH)
    return requests + [(first + place, 0) for first in _RUNS.get(kind, ())[run : run + 1]]


def _every_request(links: range) -> list[_Request]:
    errors = [one for kind in NVLINK_ERROR_FIELDS for n in links for one in _requests_for(kind, n)]
    return errors + [(field_id, link) for field_id in NVLINK_TRAFFIC_KIB for link in links]


def _errors_of(link: int, answers: _Answers) -> dict[str, float]:
    errors: dict[str, float] = {}
    for kind in NVLINK_ERROR_FIELDS:
        for request in _requests_for(kind, link):
            if (count := _count(answers.get(request))) is not None:
                errors.setdefault(kind, count)
    return errors


def _count(value: float | CallError | None) -> float | None:
    if value is None or isinstance(value, CallError):
        return None
    return value if 0 <= value <= LARGEST_ERROR_COUNT else None


def _total(values: Iterable[float | CallError | None]) -> float | CallError:
    try:
        return sum(_answered([value for value in values if value is not None]))
    except CallError as error:
        return CallError(error.code)


def _answered(results: list[float | CallError]) -> list[float]:
    """Drops the links that are not wired. Any other failure raises, as a total would be low."""
    for result in results:
        if isinstance(result, CallError) and not result.lasting:
            raise result
    answers = [result for result in results if not isinstance(result, CallError)]
    if not answers:
        raise CallError(UNSUPPORTED)
    return answers
