"""Runs the tests that lean most on each dependency again, on the oldest versions that we allow.

To run any other test on them, put the folder `OLDEST` on PYTHONPATH.
"""

import os
import re
import subprocess
import sys
from importlib import metadata

import pytest
from packaging.version import Version

from tests.support.tools import ROOT, unavailable

pytestmark = pytest.mark.slow

OLDEST = ROOT / ".tools/oldest" / sys.implementation.cache_tag
DEVICES, HTTP = "tests/unit/devices", "tests/unit/http"
TESTS = {
    "prometheus-client": ["tests/unit/collectors/test_encoder.py"],
    "nvidia-ml-py": [
        f"{DEVICES}/test_boards.py::test_a_scrape_matches_the_recording[h200-mig]",
        f"{DEVICES}/test_rules.py::test_what_the_fabric_reports",
        f"{DEVICES}/test_call_budget.py::test_a_list_of_any_length_is_whole",
        f"{DEVICES}/test_readings.py::test_gpm_gives_activity_and_traffic_from_the_second_sample_on",
        f"{DEVICES}/test_xids.py::test_an_event_counts_once_for_the_gpu_that_it_names",
    ],
    "cuda-bindings": [
        "tests/integration/exporter/test_cuda_memory.py"
        "::test_hold_follows_a_busy_gpu_and_leaves_an_exclusive_one"
    ],
    "msgspec": [
        f"{DEVICES}/test_lasting_faults.py::test_a_fault_outlives_restarts_until_the_gpu_is_reset",
        "tests/unit/reports/test_commands.py::test_a_report_of_version_1_still_opens",
    ],
    "h11": [f"{HTTP}/server/test_http.py::test_one_connection_serves_each_format"],
    "h2": [
        "tests/unit/workloads/test_kubelet.py::test_claims_are_resolved_or_counted_but_never_guessed"
    ],
    "wsproto": [f"{HTTP}/server/test_http.py::test_a_websocket_gets_each_snapshot"],
    "pyyaml": [f"{HTTP}/security/test_released_files.py"],
    "bcrypt": [f"{HTTP}/security/test_released_files.py"],
    "rich": ["tests/unit/ui/test_top.py::test_piped_it_prints_one_plain_table_with_nothing_cut"],
    "jinja2": [
        "tests/unit/reports/test_commands.py::test_the_page_needs_nothing_else_and_names_stay_text"
    ],
}


def test_each_dependency_works_at_the_oldest_version_that_is_allowed():
    if not OLDEST.is_dir():
        unavailable("the oldest dependencies are not installed (see scripts/install-tools)")
    listed = re.search(
        r"^dependencies = \[(.*?)^]", (ROOT / "pyproject.toml").read_text(), re.M | re.S
    )
    lowest = dict(re.findall(r'"([\w-]+)(?:>=([\d.]+))?', listed[1]))
    installed = {
        each.name.lower().replace("_", "-"): Version(each.version)
        for each in metadata.distributions(path=[str(OLDEST)])
    }
    assert lowest.keys() == TESTS.keys(), "each dependency needs a test here"
    assert {name: installed.get(name) for name in lowest} == {
        name: Version(version) for name, version in lowest.items()
    }, "run scripts/install-tools again"

    env = {**os.environ, "PYTHONPATH": str(OLDEST)}
    where = "import cuda.bindings.driver as d, pynvml; print(d.__file__); print(pynvml.__file__)"
    files = subprocess.check_output([sys.executable, "-c", where], env=env, text=True).splitlines()
    assert [file.startswith(str(OLDEST)) for file in files] == [True, True]

    tests = dict.fromkeys(test for each in TESTS.values() for test in each)
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", *tests]
    result = subprocess.run(command, cwd=ROOT, env=env, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
