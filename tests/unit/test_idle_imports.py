"""Most of an idle exporter's memory is the code that it has imported."""

import subprocess
import sys

import pytest

UNNEEDED = {
    "gpuvitals.cli.serve": {
        *(
            "gpuvitals.jobs.builder",
            "gpuvitals.jobs.pages.reader",
            "gpuvitals.jobs.verdicts.judge",
            "gpuvitals.reports.history",
        ),
        *(
            "gpuvitals.json_api.snapshot",
            "gpuvitals.http.client",
            "h2",
            "jinja2",
            "wsproto",
            "yaml",
        ),
    },
    "gpuvitals.devices.nvml.worker": {"dataclasses", "logging", "msgspec"},
}


@pytest.mark.parametrize("module", UNNEEDED)
def test_what_an_idle_node_does_not_need_is_not_imported(module):
    code = f"import sys, {module}; print(*sys.modules)"

    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()

    assert UNNEEDED[module].intersection(loaded) == set()
