"""A scriptable stand-in for the NVIDIA driver's libraries, loaded by the unmodified bindings.

    driver = StandIn(tmp_path / "driver", gpus=4)
    driver.set(0, utilization=80, power_mw=300_000, fan_speed=None)   # None: not supported
    driver.fault("*", gpu=3, error=15)
    subprocess.run([...], env=os.environ | driver.env)

Running processes see every change at once. `layout.VALUES` names what can be set.
"""

from tests.support.standin.boards import BOARDS, MIB, Mig, Process
from tests.support.standin.driver import StandIn

__all__ = ["BOARDS", "MIB", "Mig", "Process", "StandIn"]
