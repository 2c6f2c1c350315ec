import os
import subprocess

import pytest

from tests.support.exporter import GPUVITALS, isolated_env


@pytest.fixture
def gpuvitals(tmp_path):
    """Runs a command over a stand-in driver, apart from this machine's jobs and kernel log."""

    def run(driver, *args, env=None):
        outside = {k: v for k, v in os.environ.items() if k != "KUBERNETES_SERVICE_HOST"}
        return subprocess.run(
            [*GPUVITALS, *map(str, args)],
            env=outside | isolated_env(tmp_path) | driver.env | (env or {}),
            capture_output=True,
            text=True,
            timeout=120,
        )

    return run
