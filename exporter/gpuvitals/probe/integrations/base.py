"""What every integration has."""

from __future__ import annotations

from typing import Any

from ..recorder import Recorder


class Integration:
    part: str  # The part of the probe that is switched off if this fails.
    module = "torch"  # It is installed once the job has imported this.
    # If so, `install` is called again once the compiler is imported, to hide the hooks from it.
    runs_in_compiled_code = False

    def __init__(self, recorder: Recorder) -> None:
        self.recorder = recorder

    def install(self, module: Any) -> None:
        raise NotImplementedError
