"""Single key presses, and a wait that a resize or a new snapshot can end."""

from __future__ import annotations

import contextlib
import os
import re
import select
import signal
import sys
import termios
import tty
from types import TracebackType

_KEY = re.compile(r"\x1b[\[O][0-9;]*[A-Za-z~]|.", re.DOTALL)
_NAMES = {
    "\t": "tab",
    **dict.fromkeys(("\x1b[A", "\x1bOA", "k"), "up"),
    **dict.fromkeys(("\x1b[B", "\x1bOB", "j"), "down"),
    "\x1b[5~": "page up",
    **dict.fromkeys(("\x1b[6~", " "), "page down"),
    **dict.fromkeys(("Q", "\x03"), "q"),
    "\x1a": "suspend",
}


class Keyboard:
    """While entered, keys arrive at once and are not echoed. Use it on the main thread."""

    def __enter__(self) -> Keyboard:
        self._woken, self._waker = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        self._stdin = sys.stdin.fileno() if sys.stdin and sys.stdin.isatty() else None
        if self._stdin is not None:
            self._modes = termios.tcgetattr(self._stdin)
        self._take_keys()
        self._on_resize = signal.signal(signal.SIGWINCH, lambda *_: self.wake())
        return self

    def __exit__(
        self, kind: type | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        signal.signal(signal.SIGWINCH, self._on_resize)
        self._release_keys()

    def wake(self) -> None:
        """Ends the current wait, from any thread."""
        with contextlib.suppress(BlockingIOError):
            os.write(self._waker, b".")

    def wait(self, seconds: float) -> list[str]:
        """The keys pressed, which are none after a timeout or a wake."""
        sources = [self._woken] if self._stdin is None else [self._woken, self._stdin]
        ready, _, _ = select.select(sources, [], [], seconds)
        if self._woken in ready:
            os.read(self._woken, 4096)
        if self._stdin is None or self._stdin not in ready:
            return []
        try:
            typed = os.read(self._stdin, 4096).decode(errors="replace")
        except OSError:
            typed = ""
        # Nothing to read means that the terminal is gone.
        return [_NAMES.get(key, key) for key in _KEY.findall(typed)] or ["q"]

    def suspend(self) -> None:
        """What Ctrl-Z does, with the terminal as the shell expects it meanwhile."""
        self._release_keys()
        os.kill(0, signal.SIGTSTP)
        self._take_keys()

    def _take_keys(self) -> None:
        if self._stdin is not None:
            tty.setcbreak(self._stdin)
            modes = termios.tcgetattr(self._stdin)
            modes[3] &= ~termios.ISIG  # Ctrl-C and Ctrl-Z come as keys, so we can tidy up first.
            termios.tcsetattr(self._stdin, termios.TCSANOW, modes)

    def _release_keys(self) -> None:
        if self._stdin is not None:
            with contextlib.suppress(termios.error):
                termios.tcsetattr(self._stdin, termios.TCSAFLUSH, self._modes)
