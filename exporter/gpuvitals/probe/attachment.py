"""Installs each integration once the job has imported what it hooks."""

from __future__ import annotations

import functools
import sys
from typing import Any

from . import torch_compat
from .hooking import after_import
from .integrations import INTEGRATIONS
from .recorder import Recorder


class Attachment:
    def __init__(self, torch: Any) -> None:
        self.recorder = Recorder(torch)
        self._integrations = [integration(self.recorder) for integration in INTEGRATIONS]

    def install(self) -> None:
        has_compiler = torch_compat.COMPILER_MODULE in sys.modules
        for integration in self._integrations:
            if not (integration.runs_in_compiled_code and has_compiler):
                after_import(integration.module, functools.partial(_install, integration))
        # Importing the compiler takes seconds, so we wait until the job has.
        after_import(torch_compat.COMPILER_MODULE, self.hide_from_compiler)

    def hide_from_compiler(self, dynamo: Any) -> None:
        self.recorder.process.patcher.disable_compiler = torch_compat.compiler_disabler(dynamo)
        for integration in self._integrations:
            if integration.runs_in_compiled_code:
                after_import(integration.module, functools.partial(_install, integration))


def _install(integration: Any, module: Any) -> None:
    integration.recorder.guarded(integration.part, integration.install, module)
