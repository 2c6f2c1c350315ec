import subprocess

import pytest
import yaml

from tests.integration.cluster.node import find_tool
from tests.integration.cluster.release import CHART


@pytest.fixture(scope="module")
def helm_template():
    helm = find_tool("helm")

    def run(*options):
        command = [helm, "template", "gpuvitals", CHART, "--set=image.repository=image", *options]
        return subprocess.run(command, capture_output=True, text=True)

    return run


@pytest.fixture(scope="module")
def render(helm_template):
    """The chart's objects, as lists by kind."""

    def run(*options):
        result = helm_template(*options)
        assert result.returncode == 0, result.stderr
        objects = {}
        for item in filter(None, yaml.safe_load_all(result.stdout)):
            objects.setdefault(item["kind"], []).append(item)
        return objects

    return run
