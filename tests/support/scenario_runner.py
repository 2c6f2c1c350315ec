"""Runs each scenario in a fork of one process, since importing torch takes seconds."""

import faulthandler
import json
import multiprocessing
import os
import sys
import time
import traceback
from pathlib import Path

import torch
import torch._dynamo
import torch.distributed as dist

from gpuvitals.probe.formats import layout
from tests.support.page_decoder import Page

RANK = int(os.environ.get("RANK", 0))
SCENARIOS = {}


def scenario(function):
    SCENARIOS[function.__name__] = function
    return function


def folder():
    return Path.cwd()


def join_group(backend="gloo"):
    ranks = int(os.environ.get("WORLD_SIZE", 1))
    dist.init_process_group(backend, f"file://{folder()}/store", rank=RANK, world_size=ranks)


def page_of(pid):
    (path,) = (folder() / "pages").glob(f"*-{pid}-*{layout.PAGE_SUFFIX}")
    return Page(path.read_bytes())


def own_page():
    return until(lambda: page_of(os.getpid()))


def attachment():
    return sys._gpuvitals_probe_attached


def probe_state():
    return attachment().recorder


def until(check, meanwhile=lambda: time.sleep(0.02)):
    """A page that is read while its notes change fails its checksum, and is read again."""
    deadline = time.monotonic() + 60
    while time.monotonic() < deadline:
        try:
            if result := check():
                return result
        except (AssertionError, LookupError, ValueError):
            pass
        meanwhile()
    raise TimeoutError("the page never showed it")


def tiny_optimizer(kind=torch.optim.SGD):
    weight = torch.nn.Parameter(torch.ones(2))
    weight.grad = torch.ones(2)
    return kind([weight], lr=0.1)


def _run(name, place):
    os.chdir(place)
    os.environ["GPUVITALS_PAGE_DIR"] = str(place / "pages")
    os.dup2(os.open(place / f"{RANK}.log", os.O_WRONLY | os.O_CREAT), 2)
    faulthandler.dump_traceback_later(120, exit=True)
    torch.manual_seed(RANK)
    # Process groups are left to end with the fork: destroying one can deadlock inside gloo.
    try:
        result = SCENARIOS[name]()
    except Exception:  # As torch.multiprocessing.spawn does.
        traceback.print_exc()
        sys.exit(1)
    (place / f"{RANK}.json").write_text(json.dumps(result))


def main():
    for name in sys.argv[2:] or SCENARIOS:
        place = Path(sys.argv[1], name)
        place.mkdir(exist_ok=True)
        child = multiprocessing.get_context("fork").Process(target=_run, args=(name, place))
        child.start()
        child.join()
        (place / f"{RANK}.code").write_text(str(child.exitcode))
        (place / f"{RANK}.pid").write_text(str(child.pid))
