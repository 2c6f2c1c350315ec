"""Where `top` gets its snapshots: from an exporter or, with none here, from its own sampler."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

from gpuvitals.http.client import FetchError
from gpuvitals.settings import Settings
from gpuvitals.ui.formatters import Json
from gpuvitals.util.text import printable

if TYPE_CHECKING:
    from gpuvitals.sampling.sampler import Sampler

SCHEMA_VERSION = 1
_POLL_SECONDS = 1.0
_MAX_TEXT = 1000


class Latest(NamedTuple):
    """The last snapshot that arrived, and what went wrong since."""

    snapshot: Json
    origin: str
    changed_at: float  # time.monotonic(), so that the exporter's clock need not be right.
    problem: str = ""

    @property
    def age(self) -> float:
        return time.monotonic() - self.changed_at

    @property
    def stale(self) -> bool:
        patience = 2 * self.snapshot["sample_interval_ms"] / 1000 + 3
        return bool(self.age > patience) or has_stalled(self.snapshot)


def has_stalled(snapshot: Json) -> bool:
    """The exporter then serves its last snapshot without readings, owners or jobs."""
    driver = snapshot.get("driver")
    return isinstance(driver, dict) and driver.get("reason_code") == "stale"


class Source:
    """The first snapshot is there once this is built. Raises FetchError if there can be none."""

    def __init__(self, fetch: Callable[[], Any], url: str, own: Settings | None) -> None:
        """`own` are the settings to sample with when `fetch` fails, if that is allowed."""
        self._fetch, self._origin, self._own = fetch, url, own
        self.caveat = ""  # Set where something listens here that could not be read.
        self._sampler: Sampler | None = None
        self._closing = threading.Event()
        self._starting = threading.Lock()
        snapshot = self._read(is_first=True)
        taken_at = time.monotonic()
        if has_stalled(snapshot):  # Only the clocks can tell since when.
            taken_at -= max(0, time.time_ns() // 10**6 - max(0, snapshot["last_update_ms"])) / 1000
        self.latest = Latest(snapshot, self._origin, taken_at)

    def follow(self, changed: Callable[[], None]) -> None:
        """Keeps `latest` up to date from a thread, so that a slow exporter never holds up a key."""
        threading.Thread(target=self._poll, args=(changed,), name="poll", daemon=True).start()

    def settle(self) -> None:
        """Quantiles are differences, so a sampler that has just started needs another sample."""
        first = self.latest
        deadline = time.monotonic() + 3 * _POLL_SECONDS
        while self._sampler and first.snapshot["jobs"] and time.monotonic() < deadline:
            time.sleep(0.1)
            self._refresh()
            if self.latest.changed_at != first.changed_at:
                return

    def close(self) -> None:
        self._closing.set()
        with self._starting:
            if self._sampler:
                self._sampler.close()

    def _poll(self, changed: Callable[[], None]) -> None:
        while not self._closing.wait(_POLL_SECONDS):
            self._refresh()
            changed()

    def _refresh(self) -> None:
        try:
            snapshot = self._read(is_first=False)
        except FetchError as error:
            self.latest = self.latest._replace(problem=str(error))
            return
        is_new = snapshot["last_update_ms"] != self.latest.snapshot["last_update_ms"]
        changed_at = time.monotonic() if is_new else self.latest.changed_at
        self.latest = Latest(snapshot, self._origin, changed_at)

    def _read(self, is_first: bool) -> Json:
        try:
            return checked(self._fetch(), self._origin)
        except FetchError as error:
            # Later on, only an exporter that is gone counts, such as that of a finished `run`.
            if not self._own or self._sampler or not (is_first or error.kind == "refused"):
                raise
            self._sample_by_ourselves(self._own)
            self._origin = "sampled by top"
            if error.kind != "refused":
                self._origin = self.caveat = f"sampled by top, as {error}"
        return checked(self._fetch(), self._origin)

    def _sample_by_ourselves(self, settings: Settings) -> None:
        from gpuvitals.json_api import snapshot_json
        from gpuvitals.sampling.assembly import live_sampler

        with self._starting:
            sampler = self._sampler = live_sampler(settings)
            sampler.start()
        self._fetch = lambda: snapshot_json(sampler.latest, settings)
        sampler.wait_ready(settings.sample_timeout + 2 * settings.sample_interval)


def checked(answer: Any, origin: str) -> Json:
    """The answer with all its text made printable, so that no view can forget to."""
    numbers = ("schema_version", "last_update_ms", "sample_interval_ms")
    if not isinstance(answer, dict) or not all(type(answer.get(key)) is int for key in numbers):
        raise FetchError("garbage", f"{origin} is not a gpuvitals exporter")
    if answer["schema_version"] != SCHEMA_VERSION:
        problem = f"speaks schema version {answer['schema_version']}: upgrade gpuvitals here"
        raise FetchError("garbage", f"{origin} {problem}")
    try:
        return {key: _cleaned(value) for key, value in answer.items()}
    except RecursionError:
        raise FetchError("garbage", f"the answer of {origin} is nested too deeply") from None


def _cleaned(value: Any) -> Any:
    if isinstance(value, str):
        return printable(value, _MAX_TEXT)
    if isinstance(value, dict):
        return {_cleaned(key): _cleaned(item) for key, item in value.items()}
    return [_cleaned(item) for item in value] if isinstance(value, list) else value
