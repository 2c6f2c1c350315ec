from contextlib import ExitStack

import pytest

from tests.support.exporter import Exporter
from tests.support.standin import StandIn

QUICK = ("--sample.interval=100ms", "--sample.timeout=1500ms")


@pytest.fixture
def standin(tmp_path):
    return StandIn(tmp_path / "driver", gpus=4)


@pytest.fixture
def serve():
    """Starts a quickly sampling exporter over a stand-in driver."""
    with ExitStack() as stack:

        def start(standin, *args, cuda="off", env=None, **options):
            env = {**standin.env, **(env or {})}
            exporter = Exporter(*QUICK, f"--cuda.memory={cuda}", *args, env=env, **options)
            return stack.enter_context(exporter)

        yield start
