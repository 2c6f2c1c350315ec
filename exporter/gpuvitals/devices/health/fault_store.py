"""Reads and writes the fault file in the background, so that a bad folder costs only the memory."""

import logging
import time
from concurrent.futures import Future, wait
from functools import partial

from gpuvitals.devices.health.fault_file import FaultFile, Records
from gpuvitals.settings import Settings
from gpuvitals.util.background import in_background

_log = logging.getLogger(__name__)

_PATIENCE = 1.0  # Seconds for which the first sample waits for the file, and the end for a write.
_RETRY_AFTER = 30.0


class FaultStore:
    """At most one read and one write are under way, however long the folder hangs."""

    def __init__(self, settings: Settings) -> None:
        self._file = FaultFile(settings.state_dir, settings.procfs)
        self._writes = settings.keeps_state
        self._loading: Future[Records] | None = in_background(self._file.load)
        self._waited = False
        self._saving: Future[None] | None = None
        self._unsaved: Records | None = None
        self._retry_at = 0.0
        self._written: Records = {}
        self._problem = ""

    def take_loaded(self) -> Records:
        """Returns what the file held, once, as soon as it has been read."""
        if self._loading is None:
            return {}
        if not self._waited:
            self._waited = True
            if not wait([self._loading], _PATIENCE).done:
                _log.warning("%s does not answer, so earlier faults may be missed", self._file.path)
        if not self._loading.done():
            return {}
        loading, self._loading = self._loading, None
        if error := loading.exception():
            _log.warning("ignoring the faults in %s: %s", self._file.path, error)
            return {}
        return loading.result()

    def save(self, records: Records) -> None:
        self._unsaved = records if self._writes else None

    def advance(self) -> None:
        """Starts to write the latest records, unless a write is still under way."""
        if self._saving and self._saving.done():
            self._finish(self._saving.exception())
        if self._unsaved is not None and not self._saving and time.monotonic() >= self._retry_at:
            self._written, self._unsaved = self._unsaved, None
            self._saving = in_background(partial(self._file.save, self._written))

    def close(self) -> None:
        deadline = time.monotonic() + _PATIENCE
        for _ in range(2):  # There can be a write under way, and newer records behind it.
            self._retry_at = 0.0
            self.advance()
            if self._saving:
                wait([self._saving], deadline - time.monotonic())

    def _finish(self, error: BaseException | None) -> None:
        self._saving = None
        problem = str(getattr(error, "strerror", None) or error or "")
        if problem and problem != self._problem:
            _log.warning("a restart may forget GPU faults: %s: %s", self._file.path, problem)
        self._problem = problem
        if error:
            self._unsaved = self._unsaved or self._written
            self._retry_at = time.monotonic() + _RETRY_AFTER
