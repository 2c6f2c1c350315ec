"""The status of each part of the probe, and the wall between its failures and the job."""

from __future__ import annotations

import contextlib
from typing import Any, Callable, TypeVar

from .hooking import warn
from .page import PageWriter

Result = TypeVar("Result")


class UnavailableError(Exception):
    """A part cannot work here, for a reason that the user can read as it is."""


class Parts:
    def __init__(self) -> None:
        self.failed: set[str] = set()
        self._statuses: dict[str, tuple[str, str]] = {}
        self._page: PageWriter | None = None

    def report_to(self, page: PageWriter | None) -> None:
        self._page = page
        if page is not None:
            for part, status in list(self._statuses.items()):
                page.set_part(part, *status)

    def on(self, part: str, remark: str = "") -> None:
        self._set(part, "on", remark)

    def off(self, part: str, reason: str) -> None:
        self._set(part, "off", reason)

    def fail(self, part: str, error: Exception) -> None:
        """Switches the part off for good, with one warning."""
        if part in self.failed:
            return
        reason = " ".join(str(error).split())[:160]
        if not isinstance(error, UnavailableError):
            reason = f"{type(error).__name__}: {reason}"
        self._set(part, "failed", reason)
        self.failed.add(part)
        warn(f"the probe's {part} part is off, and the job goes on: {reason}")

    def call(self, part: str, function: Callable[..., Result], *arguments: Any) -> Result | None:
        """None if the part has failed, now or earlier."""
        if part in self.failed:
            return None
        try:
            return function(*arguments)
        except Exception as error:
            self.absorb(part, error)
            return None

    def absorb(self, part: str, error: Exception) -> None:
        """The hooks of every step catch their own errors for this, to save going through `call`."""
        if _from_a_signal_handler(error):  # Such as the job's own notice of preemption.
            del error  # Its traceback holds this frame, and a cycle would keep the job's alive.
            raise
        self.fail(part, error)

    def _set(self, part: str, status: str, reason: str) -> None:
        if part not in self.failed and self._statuses.get(part) != (status, reason):
            self._statuses[part] = (status, reason)
            if self._page is not None:
                with contextlib.suppress(Exception):  # There is nowhere left to report this.
                    self._page.set_part(part, status, reason)


def _from_a_signal_handler(error: Exception) -> bool:
    """A handler is the one function that is given its caller's frame as an argument."""
    traceback = error.__traceback__
    while traceback is not None:
        frame, traceback = traceback.tb_frame, traceback.tb_next
        for value in frame.f_locals.values():
            arguments = value if type(value) is tuple else (value,)
            if frame.f_back is not None and any(item is frame.f_back for item in arguments):
                return True
    return False
