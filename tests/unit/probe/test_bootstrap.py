"""The way in: a copy of the probe's folder, on a Python that has nothing installed."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from gpuvitals import probe
from gpuvitals.probe.formats import layout
from gpuvitals.probe.formats.layout import Exit
from tests.support.launching import PYTHON
from tests.support.page_decoder import read_pages
from tests.support.tools import ROOT, require_tool

# Just enough of torch for the probe to count batches and steps.
SMALL_TORCH = """
import sys

class Space:
    def __init__(self, **fields): vars(self).update(fields)

class Iterator:
    def __init__(self, items): self.items = iter(items)
    def __next__(self): return next(self.items)

class DataLoader(list):
    def __iter__(self): return Iterator(list.__iter__(self))

class Optimizer:
    hooks = []
    def step(self):
        for hook in self.hooks: hook(self, (), {})

class Graph:
    def capture_begin(self): pass
    def capture_end(self): pass
    def replay(self): pass

__version__ = "2.14"
_C = Space(_current_graph_task_id=lambda: -1)
add = Optimizer.hooks.append
sys.modules["torch.optim.optimizer"] = Space(
    Optimizer=Optimizer, register_optimizer_step_pre_hook=add, register_optimizer_step_post_hook=add
)
dataloader = Space(DataLoader=DataLoader, _BaseDataLoaderIter=Iterator)
utils = Space(data=Space(dataloader=dataloader, get_worker_info=lambda: None))
Tensor, is_grad_enabled = bytes, lambda: True
autograd, compiler = Space(backward=print), Space(is_dynamo_compiling=bool)
nn = Space(Module=Space(train=print), modules=Space(module=Space(_global_forward_pre_hooks={})))
utils.data._utils = Space(worker=Space(_worker_loop=print))
distributed = Space(is_available=lambda: False)
cuda = Space(CUDAGraph=Graph, is_initialized=lambda: False)
"""
TRAIN = """
import torch
optimizer = torch.Optimizer()
for batch in torch.DataLoader([1, 2, 3]):
    optimizer.step()
"""


@pytest.fixture(scope="module")
def copy(tmp_path_factory):
    folder = tmp_path_factory.mktemp("volume") / "any name"
    shutil.copytree(Path(probe.BOOTSTRAP_DIR).parent, folder)
    return folder


@pytest.fixture
def run(copy, tmp_path):
    """On Python 3.9 unless told otherwise."""
    (tmp_path / "torch.py").write_text(SMALL_TORCH)

    def run(program, python=None, paths=(), **env):
        python = python or next(ROOT.glob(".tools/*/bin/python3.9"), None)
        paths = os.pathsep.join(map(str, [copy / "bootstrap", tmp_path, *paths]))
        return subprocess.run(
            [python or require_tool("python3.9"), "-W", "error", "-c", program],
            env={"PYTHONPATH": paths, "GPUVITALS_PAGE_DIR": str(tmp_path), **env},
            cwd=tmp_path,
            capture_output=True,
            text=True,
        )

    return run


@pytest.mark.parametrize("python", [None, PYTHON])
def test_a_job_is_watched_from_a_copy_of_the_folder(run, tmp_path, python):
    job = run(TRAIN, python, GPUVITALS_RUN_ID="abc", RANK="junk", LOCAL_RANK="-4")
    assert (job.returncode, job.stderr) == (0, "")
    (page,) = read_pages(tmp_path)
    assert (page.header["steps"], page.header["batches"]) == (3, 3)
    assert [page.identity[key] for key in ("rank", "world_size", "run_id")] == [0, 1, "abc"]
    assert page.note(layout.RENDEZVOUS)["job_id"]


def test_every_module_loads_on_python_3_9_with_only_the_standard_library(run, copy):
    sources = [path.relative_to(copy) for path in copy.rglob("*.py")]
    names = [".".join(path.with_suffix("").parts) for path in sources]
    modules = [name for name in names if not name.endswith(("__init__", "sitecustomize"))]
    job = run("".join(f"import _gpuvitals_probe.{name}\n" for name in modules))
    assert (job.returncode, job.stderr) == (0, "")
    assert "cuda.cupti" in modules


def test_a_process_that_never_imports_torch_loads_next_to_nothing(run):
    listing = "import sys; print(*sys.modules)"
    added = set(run(listing).stdout.split()) - set(run(listing, PYTHONPATH="").stdout.split())
    assert "_gpuvitals_probe.hooking" in added
    assert added.isdisjoint({"typing", "threading", "json", "ctypes", "_gpuvitals_probe.page"})


def test_importing_torch_is_not_enough_for_a_page_or_a_thread(run, tmp_path):
    job = run("import torch, threading; print(threading.active_count(), torch.__loader__)")
    assert job.stdout.startswith("1 <_frozen_importlib_external.SourceFileLoader")
    assert read_pages(tmp_path) == []


def test_a_bare_search_for_torch_does_not_use_the_hook_up(run, tmp_path):
    run("import importlib.util; importlib.util.find_spec('torch')" + TRAIN)
    assert len(read_pages(tmp_path)) == 1


@pytest.mark.parametrize("disable", ["", "1"])
def test_the_sitecustomize_that_we_hide_runs_once_and_keeps_its_name(run, tmp_path, disable):
    (tmp_path / "sitecustomize.py").write_text("print('theirs'); VALUE = 7")
    job = run("import sitecustomize; print(sitecustomize.VALUE)" + TRAIN, GPUVITALS_DISABLE=disable)
    assert job.stdout.split() == ["theirs", "7"]
    assert len(read_pages(tmp_path)) == (not disable)


def test_two_copies_and_a_call_to_watch_make_one_probe(run, tmp_path):
    paths = [probe.BOOTSTRAP_DIR, ROOT / "exporter"]
    job = run("import gpuvitals; gpuvitals.watch()" + TRAIN, sys.executable, paths)
    assert job.stderr == ""
    (page,) = read_pages(tmp_path)
    assert page.header["batches"] == 3


def test_a_torch_that_has_nothing_we_expect_still_imports(run, tmp_path):
    (tmp_path / "torch.py").write_text("VALUE = 7")
    job = run("import torch; print(torch.VALUE)")
    assert (job.returncode, job.stdout) == (0, "7\n")
    assert "steps part is off, and the job goes on" in job.stderr


@pytest.mark.parametrize(
    ("ending", "code", "exception"),
    [
        ("", 0, None),
        ("1 / 0", 1, "ZeroDivisionError"),
        ("import sys; sys.excepthook = print; 1 / 0", 1, "ZeroDivisionError"),
        ("import sys; sys.exit(4)", 4, None),
        ("import sys; sys.exit('why')", 1, None),
        ("exit(5)", 5, None),
    ],
)
def test_the_page_has_the_status_with_which_the_job_ends(run, tmp_path, ending, code, exception):
    assert run(TRAIN + ending).returncode == code
    (page,) = read_pages(tmp_path)
    assert page.header["exit"] == (Exit.ERROR if code else Exit.CLEAN)
    assert (page.header["exit_code"], page.identity.get("exception")) == (code, exception)


@pytest.mark.parametrize("python", [None, PYTHON])
@pytest.mark.parametrize(
    ("ending", "code", "exception"),
    [("pass", 0, None), ("1 / 0", 1, "ZeroDivisionError"), ("raise SystemExit(6)", 6, None)],
)
def test_so_has_the_page_of_a_forked_child(run, tmp_path, python, ending, code, exception):
    child = f"get_context('fork').Process(target=exec, args=({TRAIN + ending!r}, {{}}))"
    run(f"import torch; from multiprocessing import get_context; {child}.start()", python)
    (page,) = read_pages(tmp_path)
    assert page.header["exit"] == (Exit.ERROR if code else Exit.CLEAN)
    assert (page.header["exit_code"], page.identity.get("exception")) == (code, exception)


def test_the_environment_gains_only_what_was_asked_for():
    once = probe.probed_environment({"PYTHONPATH": "a:b", "X": "1"}, hang_after=1.5)
    assert once == {
        "PYTHONPATH": f"{probe.BOOTSTRAP_DIR}:a:b",
        "X": "1",
        "GPUVITALS_JOB_HANG_AFTER": "1500ms",
    }
    assert probe.probed_environment(once) == once
    assert probe.probed_environment({"PYTHONPATH": ""}) == {"PYTHONPATH": probe.BOOTSTRAP_DIR}
