"""The source of the released version, for tests that run it beside this one."""

import subprocess
from pathlib import Path

from tests.support.tools import ROOT, require_tool, unavailable

COMMIT = "da40a9a"


def released_source(folder) -> Path:
    """Unpack the released `exporter/` from git history into `folder`, and return its path."""
    archive = subprocess.run(
        [require_tool("git"), "-C", ROOT, "archive", COMMIT, "exporter"], capture_output=True
    )
    if archive.returncode != 0:
        unavailable(f"this checkout has no history with the released commit {COMMIT}")
    Path(folder).mkdir(parents=True, exist_ok=True)
    subprocess.run([require_tool("tar"), "-x", "-C", folder], input=archive.stdout, check=True)
    return Path(folder) / "exporter"
