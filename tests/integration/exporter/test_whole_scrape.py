"""A scripted 8-GPU node, as a whole: against a reviewed file, promtool and real Prometheus."""

import json
import os
import re
import subprocess
from pathlib import Path

import jsonschema
import pytest

from gpuvitals.json_api.schema import SNAPSHOT_SCHEMA
from tests.support.devices import next_snapshots
from tests.support.exporter import GPUVITALS, Exporter, isolated_env
from tests.support.host import Host
from tests.support.prometheus import promtool_complaints
from tests.support.scripted_node import UNUSED_PID, scripted_node
from tests.support.waiting import eventually

pytestmark = pytest.mark.slow

GOLDEN = Path(__file__).with_name("scrape.golden.txt")
VOLATILE = re.compile(
    r"^((?:process_\w+|gpuvitals_\w+_(?:timestamp|duration)_seconds)(?:\{.*\})?) \S+$", re.MULTILINE
)


@pytest.fixture(scope="module")
def standin(tmp_path_factory):
    return scripted_node(tmp_path_factory.mktemp("driver"))


@pytest.fixture(scope="module")
def scrape(standin, tmp_path_factory):
    host = Host(tmp_path_factory.mktemp("host"))  # Whatever our own user and pid namespace.
    host.pod_process(UNUSED_PID, "trainer")
    flags = ("--sample.interval=200ms", "--sample.window=1s", *host.flags())
    with Exporter(*flags, env=standin.env) as exporter:
        eventually(lambda: '"pending"' not in exporter.get("/json").decode())
        next_snapshots(exporter, 6)  # Our own CUDA context leaves the window.
        return exporter.get("/metrics").decode()


def test_the_scrape_is_the_reviewed_one(scrape, request):
    steady = VOLATILE.sub(r"\1 <varies>", scrape)
    steady = re.sub(r"gpuvitals_build_info\{.*\}", "gpuvitals_build_info{<varies>}", steady)
    if request.config.getoption("--update-golden"):
        GOLDEN.write_text(steady)

    assert steady.splitlines() == GOLDEN.read_text().splitlines()


def test_promtool_has_nothing_to_say(scrape):
    assert promtool_complaints(scrape) == ""


def test_the_snapshot_command_prints_the_json_and_nothing_else(standin, tmp_path):
    env = {**os.environ, **isolated_env(tmp_path), **standin.env}

    result = subprocess.run([*GPUVITALS, "snapshot"], env=env, capture_output=True, text=True)

    assert (result.returncode, result.stderr) == (0, "")
    snapshot = json.loads(result.stdout)
    jsonschema.validate(snapshot, SNAPSHOT_SCHEMA)
    assert [each["gpu_utilization_pct"] for each in snapshot["devices"]] == list(range(0, 80, 10))
    assert [each["cuda_status"] for each in snapshot["devices"][:2]] == ["Available", "Unavailable"]


def test_the_demo_is_live_plausible_and_marked():
    with Exporter("--sample.interval=100ms", command="demo") as demo:
        first, last = next_snapshots(demo, 2)
        metrics = demo.metrics()
        assert "simulated" in demo.log()

    jsonschema.validate(last, SNAPSHOT_SCHEMA)
    assert last["simulated"] is True
    assert metrics.value("gpuvitals_simulated") == 1
    assert promtool_complaints(metrics.text) == ""
    assert len(last["devices"]) == 8
    for before, after in zip(first["devices"], last["devices"], strict=True):
        assert "Simulated" in after["name"]
        assert after["energy_joules"] > before["energy_joules"]
        assert 0 < after["power_watts"] <= after["power_limit_watts"]
        parts = sum(after[f"nvml_{part}_bytes"] for part in ("used", "free", "reserved"))
        assert parts == after["nvml_total_bytes"]
