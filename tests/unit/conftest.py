import contextlib
import os
import signal
import subprocess

import pytest

from tests.support.exporter import isolated_env
from tests.support.pages import Bench
from tests.support.tools import free_port


@pytest.fixture
def bench(tmp_path):
    with contextlib.closing(Bench(tmp_path / "pages")) as bench:
        yield bench


@pytest.fixture
def env(tmp_path):
    """`run` asks the exporter at its listen address, which must not be this machine's own."""
    address = {"GPUVITALS_WEB_LISTEN_ADDRESS": f"127.0.0.1:{free_port()}"}
    return {**os.environ, **isolated_env(tmp_path), **address, "OMP_NUM_THREADS": "1"}


@pytest.fixture
def spawn(env, tmp_path):
    """Starts processes, each in a session of its own that ends with the test."""
    started = []

    def start(*words, **options):
        defaults = {"env": env, "cwd": tmp_path, "text": True, "stdin": subprocess.PIPE}
        options = {**defaults, "stdout": subprocess.PIPE, **options}
        started.append(subprocess.Popen(list(map(str, words)), start_new_session=True, **options))
        return started[-1]

    yield start
    for process in started:
        with process, contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
