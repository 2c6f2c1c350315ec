"""The product as a user gets it: installed outside the checkout, with no development package."""

import sys

import pytest

from tests.integration.install.installing import from_a_wheel, install, run
from tests.support.exporter import Exporter
from tests.support.prometheus import Prometheus, promtool_complaints
from tests.support.scripted_node import GIB, UNUSED_PID, scripted_node
from tests.support.tools import ROOT, require_tool
from tests.support.waiting import eventually

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]

OLDEST_RELEASES = ("prometheus-client==0.20.0", "nvidia-ml-py==12.535.161", "cuda-bindings==12.8.0")


def from_git_with_the_oldest_python_and_libraries(source, folder):
    python = ROOT / ".tools/python310/bin/python3.10"
    python = python if python.exists() else require_tool("python3.10")
    return install(python, folder / "venv", f"git+{source.as_uri()}", *OLDEST_RELEASES)


@pytest.mark.parametrize("installed", [from_a_wheel, from_git_with_the_oldest_python_and_libraries])
def test_prometheus_returns_the_scripted_values(installed, source, tmp_path):
    program = [installed(source, tmp_path)]
    standin = scripted_node(tmp_path / "driver")
    expected = {
        "gpuvitals_utilization_ratio": [gpu / 10 for gpu in range(8)],
        "gpuvitals_memory_controller_utilization_ratio": [gpu / 20 for gpu in range(8)],
        "gpuvitals_memory_used_bytes": [8 * gpu * GIB for gpu in range(8)],
        "gpuvitals_temperature_celsius": [40 + gpu for gpu in range(8)],
        "gpuvitals_power_watts": [100.5 + 50 * gpu for gpu in range(8)],
        "gpuvitals_energy_joules_total": [1000 * (gpu + 1) for gpu in range(8)],
        'gpuvitals_clock_hertz{clock="sm"}': [1e9 + 1e8 * gpu for gpu in range(8)],
        f'gpuvitals_process_memory_bytes{{pid="{UNUSED_PID}"}}': [7 * n * GIB for n in range(1, 8)],
        "gpuvitals_cuda_memory_free_bytes > bool 80e9": [1],
        'sum(gpuvitals_source_up{source="nvml"})': [8],
        "min(gpuvitals_collector_success)": [1],
    }

    with (
        Exporter(program=program, env=standin.env) as exporter,
        Prometheus(tmp_path / "prometheus", [exporter.address]) as prometheus,
    ):

        def returns(query, values):
            rows = sorted(prometheus.query(query), key=lambda row: row[0].get("gpu"))
            assert [value for _, value in rows] == values, query
            return True

        for query, values in expected.items():
            eventually(lambda query=query, values=values: returns(query, values))
        assert promtool_complaints(exporter.metrics().text) == ""
        assert b"<title>" in exporter.get("/")

        standin.fault("*", 5, error=15)
        eventually(lambda: returns('gpuvitals_source_up{source="nvml", gpu="5"}', [0]))
        assert returns("count(gpuvitals_power_watts)", [7])

    with Exporter(program=program, command="demo") as demo:
        assert eventually(lambda: demo.json()["jobs"])
        assert demo.json()["failed_stages"] == []


def test_the_readmes_command_needs_no_gpu_compiler_or_torch(source, tmp_path):
    clone, tools = tmp_path / "clone", tmp_path / "bin"
    run("git", "clone", "--quiet", source, clone)
    tools.mkdir()
    for name in ("cat", "cksum", "dirname"):
        (tools / name).symlink_to(require_tool(name))
    (tools / "python3").symlink_to(sys._base_executable)
    start = [require_tool("env"), f"PATH={tools}", clone / "scripts/start"]

    run(*start, "--version")

    assert not list(clone.glob(".venv/lib/*/site-packages/torch"))
    with Exporter(program=start) as exporter:
        assert exporter.metrics().value("gpuvitals_driver_up") is not None
    with Exporter(program=start, command="demo") as demo:
        assert len(demo.metrics().select("gpuvitals_power_watts")) == 8
