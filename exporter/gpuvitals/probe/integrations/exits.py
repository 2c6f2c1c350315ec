"""Notes how the process ends. A signal or `os._exit` leaves no note, which says as much."""

from __future__ import annotations

import _sitebuiltins
import atexit
import functools
import sys
import threading
from typing import Any

from .. import endings
from ..formats.layout import Header
from ..hooking import after_import
from .base import Integration


class ExitIntegration(Integration):
    part = "exit"
    _requested: tuple[int, BaseException | None, int] | None = None

    def install(self, module: Any) -> None:
        call = self.recorder.guarded
        original_hook, original_exit = sys.excepthook, sys.exit

        def excepthook(kind: Any, error: BaseException, traceback: Any) -> None:
            try:
                original_hook(kind, error, traceback)  # First: a broken GPU may hold us up.
            finally:
                if not hasattr(sys, "ps1"):  # At a prompt, an exception ends nothing.
                    call("exit", self._end, 1, error)

        @functools.wraps(original_exit)
        def noting_exit(status: Any = None) -> Any:
            call("exit", self._note_request, status)
            original_exit(status)

        quitter: Any = _sitebuiltins.Quitter  # The class of the built-in `exit` and `quit`.
        original_quit = quitter.__call__

        def noting_quit(instance: Any, code: Any = None) -> None:
            call("exit", self._note_request, code)
            original_quit(instance, code)

        sys.excepthook, sys.exit, quitter.__call__ = excepthook, noting_exit, noting_quit
        atexit.register(call, "exit", self._before_shutdown)  # Which runs after the next.
        atexit.register(call, "exit", self._at_exit)
        self.recorder.process.at_exit = functools.partial(call, "exit", self._at_exit)
        after_import("multiprocessing.process", self._watch_children)

    def _watch_children(self, process: Any) -> None:
        """multiprocessing catches a child's exception itself, so no excepthook sees it."""
        original, call = process.BaseProcess.run, self.recorder.guarded

        @functools.wraps(original)
        def run(child: Any) -> None:
            try:
                original(child)
            except SystemExit as request:
                call("exit", self._note_request, request.code)
                raise
            except BaseException as error:
                call("exit", self._end, 1, error)
                raise

        process.BaseProcess.run = run

    def _note_request(self, status: object) -> None:
        session = self.recorder.session
        if threading.current_thread() is threading.main_thread():
            self._requested = (
                _code(status),
                _uncaught(sys.exc_info()[1]),
                session.page.work_done() if session else -1,
            )

    def _at_exit(self) -> None:
        session = self.recorder.session
        if session is None:
            self.recorder.arrival.end(self._requested[0] if self._requested else 0, None)
            return
        # A child of multiprocessing gets here while its exception is still on its way up.
        error = sys.exc_info()[1]
        if error is None and not hasattr(sys, "ps1"):
            error = getattr(sys, "last_value", None)  # The job has replaced our excepthook.
        if self._requested and self._requested[2] == session.page.work_done():
            code, cause, _ = self._requested
            self._end(code, cause if code else None)
        elif isinstance(error, SystemExit):
            self._end(_code(error.code), None)
        else:
            self._end(1 if error else _forked_child_code(), error)

    def _before_shutdown(self) -> None:
        if session := self.recorder.session:
            failed = session.page.words[Header.EXIT_CODE] != 0
            session.collectives.futures.before_shutdown(failed)

    def _end(self, code: int, error: BaseException | None) -> None:
        session = self.recorder.session
        if session is None and error is not None and _worth_a_page(self.recorder.torch, error):
            session = self.recorder.active()
        if session is not None:
            session.end(code, error)
        else:
            self.recorder.arrival.end(code, error)


def _worth_a_page(torch: Any, error: BaseException) -> bool:
    """Whether a process that did no work was a rank, or at least ran out of GPU memory."""
    distributed = torch.distributed
    lacks_memory = endings.describe(error).get("out_of_memory") == "gpu"
    return lacks_memory or (distributed.is_available() and distributed.is_initialized())


def _uncaught(error: BaseException | None) -> BaseException | None:
    return None if isinstance(error, SystemExit) else error


def _code(status: object) -> int:
    if status is None:
        return 0
    return status & 0xFF if isinstance(status, int) else 1


def _forked_child_code() -> int:
    """For a Process with its own `run`. Since Python 3.12.4 only this trace is left by now."""
    frame: Any = sys._getframe()
    while frame is not None and frame.f_code.co_name != "_bootstrap":
        if frame.f_code.co_filename.endswith("multiprocessing/popen_fork.py"):
            return _code(frame.f_locals.get("code"))
        frame = frame.f_back
    return 0
