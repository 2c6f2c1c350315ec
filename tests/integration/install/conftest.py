import shutil

import pytest

from tests.integration.install.installing import run
from tests.support.tools import ROOT, require_tool


@pytest.fixture(scope="session")
def source(tmp_path_factory):
    """A repository of the files that make up the package, as they are now."""
    folder = tmp_path_factory.mktemp("source")
    for name in ("exporter", "scripts"):
        shutil.copytree(ROOT / name, folder / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, folder)
    git = (require_tool("git"), "-c", "user.name=test", "-c", "user.email=test@example.org")
    for words in (("init", "--quiet"), ("add", "."), ("commit", "--quiet", "--message=Test")):
        run(*git, *words, cwd=folder)
    return folder
