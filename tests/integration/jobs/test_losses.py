"""Each cause of lost time in a real job, on gloo and on emulated NCCL.

The jobs are those of the accuracy benchmark, with large faults from the start. Loaders, ranks that
are late now and then, and slowdowns are in test_slow_places.py.
"""

import contextlib
import os
from dataclasses import replace

import pytest

from benchmarks.accuracy.losses.scenarios import KINDS, loss_scenario, quota_folder
from benchmarks.accuracy.record import running_job, start_launcher
from gpuvitals.jobs.monitor import JobMonitor
from gpuvitals.settings import Settings
from gpuvitals.workloads.model import NOBODY
from tests.support.tools import require_root
from tests.support.waiting import eventually

pytestmark = pytest.mark.slow

CASES = {
    "gloo": ("gc_on_any", "imbalance", "cpu_quota", "recompiling", "heavy_stage"),
    "nccl": ("gc_on_one", "imbalance", "allocator", "starved_alone", "hidden_loader"),
}


def plan_of(backend, kind):
    plans = (loss_scenario(seed, backend) for seed in range(len(KINDS)))
    plan = next(plan for plan in plans if plan.kind == kind)
    size = min(plan.world_size, 4 if kind == "heavy_stage" else 2)
    layout = plan.layout.replace("fsdp2", "ddp")
    onset = min(plan.onset_step, 14)
    return replace(plan, world_size=size, rank=size - 1, layout=layout, size=1.0, onset_step=onset)


@pytest.fixture(scope="module")
def views(request, tmp_path_factory):
    """A function that samples every job of one backend, and returns their views by kind."""
    require_root()
    backend, folder = request.param, tmp_path_factory.mktemp("losses")
    with contextlib.ExitStack() as stack:
        stack.callback(remove_quota, plan_of(backend, "cpu_quota"))
        launcher = stack.enter_context(start_launcher(backend, folder))
        assert launcher.stdout.readline()
        monitors = {}
        for kind in CASES[backend]:
            _, pages = stack.enter_context(running_job(launcher, folder, plan_of(backend, kind)))
            monitors[kind] = JobMonitor(Settings(page_dir=str(pages)), lambda pid: NOBODY)
            stack.callback(monitors[kind].close)
        yield lambda: {kind: job for kind, m in monitors.items() for job in m.sample(()).jobs}


def remove_quota(plan):
    with contextlib.suppress(FileNotFoundError):
        os.rmdir(quota_folder(plan))


@pytest.mark.parametrize(
    ("views", "backend", "kind"),
    [(b, b, kind) for b, kinds in CASES.items() for kind in kinds if kind != "hidden_loader"],
    indirect=["views"],
    scope="module",
)
def test_the_cause_is_named_and_leads_the_losses(views, backend, kind):
    def check():
        view = views()[kind].view
        verdict = view.verdict
        assert (verdict.state, verdict.cause, verdict.ranks) == plan_of(backend, kind).expected
        assert (view.losses[0].cause, view.losses[0].ranks) == (verdict.cause, verdict.ranks)
        assert verdict.advice
        assert kind != "cpu_quota" or any("cgroup's quota" in line for line in verdict.evidence)
        return True

    eventually(lambda: kind in views(), 90, interval=0.5)
    eventually(check, 120, interval=0.5)


@pytest.mark.parametrize(
    ("views", "backend"), [("nccl", "nccl")], indirect=["views"], scope="module"
)
def test_a_loader_that_the_gpu_hides_costs_nothing(views, backend):
    def job():
        found = views().get("hidden_loader")
        return found and found.ranks[0].state.steps > 80 and found

    found = eventually(job, 120, interval=0.5)
    assert found.view.verdict.cause != "dataloader"
    assert sum(loss.ratio for loss in found.view.losses if loss.cause == "dataloader") < 0.05
