"""A GPU machine may be offline, with little more than torch and pytest."""

import subprocess
import sys

import pytest

from tests.support.tools import ROOT

LACKING = [
    *("bcrypt", "h2", "wsproto", "websockets", "jsonschema", "cryptography", "playwright"),
    *("grpc", "grpc_tools", "grafana_foundation_sdk", "lightning", "accelerate"),
]


@pytest.mark.slow
def test_the_hardware_tests_are_collected_without_the_other_tests_packages():
    program = f"import sys, pytest; sys.modules.update(dict.fromkeys({LACKING}))\n"
    program += "sys.exit(pytest.main(['-m', 'gpu', '--collect-only', '--quiet']))"

    result = subprocess.run([sys.executable, "-c", program], cwd=ROOT, capture_output=True)

    assert result.returncode == 0, result.stdout.decode()
    for area in ("devices", "health", "probe", "harm", "timing", "verdicts"):
        assert f"/test_{area}.py::" in result.stdout.decode()
