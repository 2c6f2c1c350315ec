"""Installs the emulator into a stand-in driver, and gives the variables that select it."""

import os
import shutil
import sys
from dataclasses import asdict, dataclass

from tests.support.emulator import build
from tests.support.standin import MIB, StandIn


@dataclass(frozen=True)
class Settings:
    """Each reaches a job as `EMULATOR_<NAME>`, which a process reads when it first needs it."""

    kernel_us: float = 0  # The device time of any kernel but torch.cuda._sleep.
    launch_us: float = 0  # The host time that is added to a launch.
    queue_depth: int = 1024  # The host blocks once a stream holds this many tasks.
    nccl_us: float = 50  # The latency of the wire.
    nccl_mb_s: float = 1000  # At the default speed, a megabyte takes a millisecond.
    nccl_buffer_kib: int = 512  # Sends and broadcasts that fit finish without their receiver.
    notice_dead_peer: bool = False  # NCCL notices one over sockets, but not over NVLink.

    def variables(self):
        return {f"EMULATOR_{key.upper()}": str(float(value)) for key, value in asdict(self).items()}


class Emulator:
    """Emulated GPUs in `folder`. `settings` are those of `Settings`.

    `driver` is the `StandIn` that scripts them, and `python` has the CUDA build of torch. `env`
    is for an exporter, and `job_env` for a job or whatever launches one. `memory_mib` replaces
    the board's memory with an empty one of that size.

    Without that Python or a compiler, a test is skipped (in CI, it fails), and any other caller
    gets an `EmulatorUnavailableError`.
    """

    def __init__(
        self, folder, gpus=4, *, board="h100", cuda_order=None, memory_mib=None, **settings
    ):
        self.settings = Settings(**settings)
        self.python, libraries = _build_or_skip()
        self.driver = StandIn(folder, gpus, board, libraries=("nvml",), cuda_order=cuda_order)
        if memory_mib is not None:
            for gpu in range(gpus):
                self.driver.set(
                    gpu, memory_total=memory_mib * MIB, memory_reserved=0, memory_used=0
                )
        # The library finds the stand-in's state in its own folder.
        for name in (build.CUDA, build.CUPTI, build.CUPTI_REDIRECT):
            shutil.copy(libraries / name, self.driver.folder)
        self.env = dict(self.driver.env)
        self.job_env = {
            **self.env,
            **self.settings.variables(),
            "LD_PRELOAD": str(self.driver.folder / build.CUDA),
            "LD_AUDIT": str(self.driver.folder / build.CUPTI_REDIRECT),
            "EMULATOR_CUPTI": str(self.driver.folder / build.CUPTI),
        }


def _build_or_skip():
    try:
        python = build.cuda_python()
        return python, build.libraries(python)
    except build.EmulatorUnavailableError as error:
        if "pytest" in sys.modules and "PYTEST_CURRENT_TEST" in os.environ:
            from tests.support.tools import unavailable

            unavailable(str(error))
        raise
