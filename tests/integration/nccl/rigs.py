"""The two places where NCCL scenarios run: the emulator, and the real GPUs of this machine."""

from typing import NamedTuple

import pytest

from tests.support.emulator import Emulator
from tests.support.launching import PYTHON

RIGS = ["emulator", pytest.param("hardware", marks=pytest.mark.gpu)]


class Rig(NamedTuple):
    python: str
    env: dict  # For an exporter.
    job_env: dict
    is_real: bool


def start_rig(kind, folder, **settings):
    """`settings` are the emulator's."""
    if kind == "hardware":
        return Rig(PYTHON, {}, {}, True)
    emulator = Emulator(folder, **settings)
    return Rig(emulator.python, emulator.env, emulator.job_env, False)
