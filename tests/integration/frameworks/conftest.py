import contextlib

import pytest

from tests.support.network import Namespace, Network
from tests.support.tools import ROOT, unavailable


@pytest.fixture(scope="module")
def python():
    """The Python that has the frameworks."""
    home = ROOT / ".tools/frameworks"
    if not (home / ".installed").exists():
        unavailable("the training frameworks are not installed (see scripts/install-tools)")
    return home / "bin/python"


@pytest.fixture(scope="module")
def start():
    """Moves the tests to a network with nothing but loopback, and starts commands there."""
    with Network(0) as network, contextlib.closing(Namespace("localhost")) as closed:
        closed.configure("link set lo up")
        with closed.entered():
            yield lambda command, env, log: network.start(closed, command, env, log)
