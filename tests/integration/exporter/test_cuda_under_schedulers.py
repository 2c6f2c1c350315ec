"""An epilog drains a node that has a GPU process, so a scheduler's node gets no hasty context."""

from contextlib import closing

import pytest

from gpuvitals.devices.cuda import idle
from gpuvitals.devices.cuda.monitor import CudaMonitor
from gpuvitals.settings import Settings
from gpuvitals.workloads.attribution import Attributor
from tests.integration.exporter.test_cuda_policy import Rig
from tests.support.host import Host
from tests.support.standin import StandIn
from tests.support.waiting import eventually


@pytest.fixture
def standin(tmp_path):
    return StandIn(tmp_path / "driver", gpus=1)


@pytest.fixture
def host(tmp_path, monkeypatch):
    for name in ("SLURM_JOB_ID", "KUBERNETES_SERVICE_HOST"):
        monkeypatch.delenv(name, raising=False)
    return Host(tmp_path / "host")


def settled_reason(exporter):
    def reasons():
        metrics = exporter.metrics()
        if metrics.select("gpuvitals_cuda_memory_free_bytes"):
            return "read"
        skips = metrics.select("gpuvitals_source_unavailable_info", source="cuda")
        return next((s.labels["reason"] for s in skips if s.labels["reason"] != "pending"), None)

    return eventually(reasons)


@pytest.mark.parametrize(
    ("daemon", "env", "expected"),
    [
        ("bash", {}, "read"),
        ("slurmd", {}, "scheduler"),
        ("kubelet", {}, "scheduler"),
        ("pbs_mom", {}, "scheduler"),
        ("bash", {"SLURM_JOB_ID": "7"}, "scheduler"),
        ("bash", {"KUBERNETES_SERVICE_HOST": "127.0.0.1"}, "scheduler"),
    ],
)
def test_only_a_workstation_is_read_at_once(serve, standin, host, daemon, env, expected):
    host.process(700, name=daemon)
    exporter = serve(standin, *host.flags(), cuda="auto", env=env)

    assert settled_reason(exporter) == expected
    assert len(standin.events("context")) == (expected == "read")


def test_hold_is_obeyed_under_a_scheduler(serve, standin, host):
    host.process(700, name="slurmd")

    assert settled_reason(serve(standin, *host.flags(), cuda="hold")) == "read"


@pytest.fixture
def slurm_node(request, standin, host, tmp_path, monkeypatch):
    """A node with a job-mapping folder, unless the test's parameter is False."""
    monkeypatch.setenv("LD_LIBRARY_PATH", standin.env["LD_LIBRARY_PATH"])
    host.process(700, name="slurmd")
    settings = Settings(
        procfs=str(host.procfs),
        pod_resources=str(tmp_path / "no-kubelet.sock"),
        dcgm_hpc_job_mapping_dir=str(tmp_path) if getattr(request, "param", True) else None,
    )
    rig = Rig(standin, settings)
    with closing(Attributor(settings)) as owners, closing(rig.node):
        rig.cuda = CudaMonitor(settings, clock=lambda: rig.now, find_scheduler=owners.scheduler)
        yield rig
        rig.cuda.close()


@pytest.mark.parametrize("use", ["process", "allocation"])
def test_a_gpu_known_to_be_free_is_read_after_minutes_without_use(slurm_node, use):
    rig, almost = slurm_node, idle.IDLE_UNDER_SCHEDULER_SECONDS - 1
    assert rig.settle().cuda.reason == "recently_used"
    rig.now += almost
    if use == "process":
        rig.standin.set_processes(0, {4242: 2**30})
        assert rig.settle().cuda.reason == "busy"
        rig.standin.set_processes(0, {})
    else:
        assert rig.settle(allocated={rig.standin.gpus[0].uuid}).cuda.reason == "allocated"

    for wait in (2, almost):
        rig.now += wait
        assert (rig.settle().cuda.reason, rig.contexts()) == ("recently_used", 0)
    rig.now += 2
    assert rig.settle().cuda_memory
    assert rig.contexts() == 1


@pytest.mark.parametrize("slurm_node", [False], indirect=True)
def test_a_gpu_whose_allocation_is_unknown_is_never_read(slurm_node):
    slurm_node.settle()
    slurm_node.now += 86400

    assert (slurm_node.settle().cuda.reason, slurm_node.contexts()) == ("scheduler", 0)


def test_a_job_mapping_does_not_tell_of_pods(slurm_node, host):
    host.process(701, name="kubelet")

    assert slurm_node.settle().cuda.reason == "scheduler"
