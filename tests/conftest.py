import functools
import logging
import os
import shutil
import subprocess
import tempfile

import pytest
from hypothesis import HealthCheck, settings

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")
pytest.register_assert_rewrite("tests.support")

# Verdicts on real jobs notice a busy machine, and any exporter notices a Slurm or a kubelet.
ALONE = ("cluster", "frameworks", "jobs", "nccl", "node", "slurm")


def pytest_addoption(parser):
    parser.addoption("--update-golden", action="store_true", help="rewrite the golden files")


def pytest_configure(config):
    # Fixtures that outlive one test must not keep reports or faults in the real home folder.
    state_home = tempfile.TemporaryDirectory(prefix="gpuvitals-state-", ignore_cleanup_errors=True)
    config.add_cleanup(state_home.cleanup)
    os.environ["XDG_STATE_HOME"] = state_home.name
    # A developer's own settings must not reach the exporters that the tests start.
    for name in [name for name in os.environ if name.startswith("GPUVITALS_")]:
        del os.environ[name]
    if not has_gpu():  # Then it could only hide the stand-in's GPUs.
        os.environ.pop("CUDA_VISIBLE_DEVICES", None)


def pytest_ignore_collect(collection_path, config):
    """`-m gpu` imports no other test, so a GPU machine needs none of their packages."""
    if config.option.markexpr != "gpu":
        return None
    files = collection_path.rglob("test_*.py") if collection_path.is_dir() else [collection_path]
    return None if any(_may_need_gpu(file) for file in files) else True


def _may_need_gpu(file):
    """A test has the mark itself, or gets it from `RIGS`, directly or through a fixture."""
    conftest = file.with_name("conftest.py")
    sources = [path.read_bytes() for path in (file, conftest) if path.exists()]
    return any(word in source for source in sources for word in (b"mark.gpu", b"RIGS"))


@pytest.fixture(autouse=True)
def _logging_stays_on():
    """Some commands silence logging for their process, which here is the tests' own."""
    yield
    logging.disable(logging.NOTSET)


@pytest.fixture(autouse=True)
def _own_state_folder(monkeypatch):
    """No test finds the reports or the lasting faults of another. Whoever writes creates it."""
    monkeypatch.setenv("XDG_STATE_HOME", f"{os.environ['XDG_STATE_HOME']}/{os.urandom(8).hex()}")


@functools.cache
def has_gpu():
    if not shutil.which("nvidia-smi"):
        return False
    listing = subprocess.run(["nvidia-smi", "-L"], capture_output=True, text=True, timeout=60)
    return listing.returncode == 0 and "GPU 0" in listing.stdout


@pytest.hookimpl(tryfirst=True)  # So that `-m` sees the marks.
def pytest_collection_modifyitems(items):
    for item in items:
        if item.path.parent.name in ALONE and item.path.parent.parent.name == "integration":
            item.add_marker(pytest.mark.alone)
    needing_gpu = [item for item in items if item.get_closest_marker("gpu")]
    if needing_gpu and not has_gpu():
        for item in needing_gpu:
            item.add_marker(pytest.mark.skip(reason="no NVIDIA GPU"))
