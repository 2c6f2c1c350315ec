"""Rules about the probe's source that no import contract can state."""

import ast
from pathlib import Path

from gpuvitals import probe

FOLDER = Path(probe.__file__).parent
# Private names of Python's own, and the mark on our wrappers.
NOT_TORCHS = {"_fields", "_getframe", "_current_frames", "_asdict", "_replace", "_gpuvitals"}


def private_attributes(path):
    """Those that the file takes from anything but `self`."""
    for node in ast.walk(ast.parse(path.read_text())):
        is_private = isinstance(node, ast.Attribute) and node.attr[0] == "_" != node.attr[1:2]
        if is_private and getattr(node.value, "id", "") not in ("self", "cls"):
            yield node.attr


def test_torchs_private_api_is_used_in_one_module():
    users = {
        path.name for path in FOLDER.rglob("*.py") if set(private_attributes(path)) - NOT_TORCHS
    }
    assert users == {"torch_compat.py"}
