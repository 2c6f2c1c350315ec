"""An emulated GPU, on which the unmodified CUDA build of torch runs. See docs/emulator.md.

    emulator = Emulator(tmp_path / "gpus", gpus=2, kernel_us=10)
    subprocess.run([emulator.python, "job.py"], env=os.environ | emulator.job_env)

Nothing here imports pytest, so benchmarks and jobs can use it too.
"""

from tests.support.emulator.build import EmulatorUnavailableError
from tests.support.emulator.environment import Emulator, Settings

__all__ = ["Emulator", "EmulatorUnavailableError", "Settings"]
