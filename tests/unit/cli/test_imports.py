"""What the exporter's main process loads, which decides most of its memory."""

import sys

import pytest

from tests.support.exporter import Exporter
from tests.support.standin import StandIn

HEAVY = {"torch", "pynvml", "cuda", "yaml", "bcrypt", "rich", "h2", "wsproto"}


@pytest.mark.slow
def test_serving_a_scrape_loads_nothing_heavy(tmp_path):
    program = (sys.executable, "-X", "importtime", "-m", "gpuvitals")
    with Exporter(program=program, env=StandIn(tmp_path).env, echo_log=False) as exporter:
        assert exporter.metrics().value("gpuvitals_driver_up") == 1
        loaded = {line.rpartition("|")[2].strip() for line in exporter.log().splitlines()}

    assert "prometheus_client.registry" in loaded
    assert loaded & HEAVY == set()
