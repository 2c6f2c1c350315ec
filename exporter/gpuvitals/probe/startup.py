"""Arranges for the probe to attach, once in a process, when torch is imported."""

from __future__ import annotations

import sys

from .hooking import after_import

# On `sys`, because the bootstrap and `gpuvitals.watch()` load separate copies of this package.
_ATTACHED = "_gpuvitals_probe_attached"


def attach_once() -> None:
    if not hasattr(sys, _ATTACHED):
        setattr(sys, _ATTACHED, True)
        after_import("torch", _attach)


def _attach(torch: object) -> None:
    from . import run_notice
    from .attachment import Attachment

    run_notice.send(run_notice.ATTACHED)
    attachment = Attachment(torch)
    setattr(sys, _ATTACHED, attachment)
    attachment.install()
