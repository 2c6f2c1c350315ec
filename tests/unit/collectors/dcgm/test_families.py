import pytest
from msgspec.structs import replace

from gpuvitals.collectors.dcgm.families import Families
from gpuvitals.devices import reasons
from gpuvitals.devices.health.rules import HealthJudge
from gpuvitals.devices.model import AVAILABLE, Device, Driver, MigInstance, SourceState, Status, Xid
from gpuvitals.sampling.snapshot import Snapshot
from gpuvitals.workloads.model import Allocation, Claim, Owner, Ownership

POWER = "DCGM_FI_DEV_POWER_USAGE"
READINGS = {"power_watts": 300, "nvml_used_bytes": 9 << 30, "tensor_active_pct": 50}
GPU = Device(
    1, "GPU-a", "NVIDIA H100", "00000000:8D:00.0", minor=5, readings=READINGS, xid_sources=("nvml",)
)
MIG = replace(
    GPU,
    instances=(
        MigInstance(2, "3g.40gb", ("MIG-a",), {"nvml_used_bytes": 1 << 30}),
        MigInstance(9, "1g.10gb", ("MIG-b",)),
    ),
)
FIXED = {"gpu", "UUID", "pci_bus_id", "device", "modelName", "Hostname"}


def pod(name, **details):
    return Allocation(Owner("ml", name, "main", pod_uid=f"uid-{name}"), **details)


def snapshot(device=GPU, *allocations, at=1000.0):
    ownership = Ownership(allocations={device.uuid: allocations})
    return Snapshot(at, False, Driver(AVAILABLE, "590.48"), (device,), ownership)


@pytest.fixture
def families(tmp_path):
    def make(*rows, **environ):
        path = tmp_path / "counters.csv"
        path.write_text("\n".join(rows))
        return Families("classic", str(path) if rows else None, {"NODE_NAME": "n1", **environ})

    return make


def series(families, name, snapshot):
    (family,) = [family for family in families.of(snapshot) if family.name == name]
    return [(sample.labels, sample.value) for sample in family.samples]


def extras(families, name, snapshot):
    """The labels beyond the fixed ones, as text, and the value."""
    return [
        (
            " ".join(f"{key}={text}" for key, text in sorted(labels.items()) if key not in FIXED),
            value,
        )
        for labels, value in series(families, name, snapshot)
    ]


def test_labels_come_in_its_order_and_device_follows_the_index(families):
    ((labels, _),) = series(families(), "DCGM_FI_DEV_XID_ERRORS", snapshot(GPU, pod("train")))
    assert " ".join(labels) == (
        "gpu UUID pci_bus_id device modelName Hostname DCGM_FI_DRIVER_VERSION "
        "container err_code err_msg namespace pod"
    )
    assert (labels["gpu"], labels["device"]) == ("1", "nvidia1")


def test_its_switches_change_the_labels(families):
    switched = families(
        POWER,
        "DCGM_FI_DEV_FB_USED, label",
        DCGM_EXPORTER_NO_HOSTNAME="true",
        DCGM_EXPORTER_USE_OLD_NAMESPACE="1",
        DCGM_EXPORTER_REPLACE_BLANKS_IN_MODEL_NAME="true",
        DCGM_EXPORTER_KUBERNETES_ENABLE_POD_UID="true",
    )
    assert series(switched, POWER, snapshot(GPU, pod("train")))[0][0] == {
        "gpu": "1",
        "uuid": "GPU-a",
        "pci_bus_id": "00000000:8D:00.0",
        "device": "nvidia1",
        "modelName": "NVIDIA-H100",
        "DCGM_FI_DEV_FB_USED": "9216",
        "container_name": "main",
        "pod_name": "train",
        "pod_namespace": "ml",
        "pod_uid": "uid-train",
    }
    without_pods = families(POWER, DCGM_EXPORTER_KUBERNETES="false")
    assert extras(without_pods, POWER, snapshot(GPU, pod("train"))) == [("", 300)]


def test_a_shared_gpu_is_repeated_for_each_pod_only_on_request(families):
    shared = snapshot(GPU, pod("a", replica="0"), pod("b", replica="3"))
    assert extras(families(POWER), POWER, shared) == [("container=main namespace=ml pod=a", 300)]
    assert extras(families(POWER, KUBERNETES_VIRTUAL_GPUS="true"), POWER, shared) == [
        ("container=main namespace=ml pod=a vgpu=0", 300),
        ("container=main namespace=ml pod=b vgpu=3", 300),
    ]


def test_each_hpc_job_gets_a_copy(families):
    jobs = [Allocation(Owner(slurm_job_id=job)) for job in ("42", "42", "43")]
    found = extras(families(POWER), POWER, snapshot(GPU, *jobs))
    assert found == [("hpc_job=42", 300), ("hpc_job=43", 300)]


def test_mig_instances_repeat_the_boards_power_but_never_borrow_its_memory_or_load(families):
    claim = Claim("c", "ml", "gpu.nvidia.com", "n1", "gpu-5-mig-1g10gb-19-0")
    node = snapshot(MIG, pod("small", gpu_instance=9, claim=claim))
    made = families(KUBERNETES_ENABLE_DRA="true")
    (large, first), (small, second) = series(made, POWER, node)
    assert (first, second) == (300, 300)
    assert (large["UUID"], large["GPU_I_PROFILE"], large.get("pod")) == ("GPU-a", "3g.40gb", None)
    assert (small["GPU_I_ID"], small["pod"], small["dra_mig_device_uuid"]) == (
        "9",
        "small",
        "MIG-b",
    )
    assert series(made, "DCGM_FI_DEV_FB_USED", node) == [(large, 1024)]
    assert series(made, "DCGM_FI_PROF_PIPE_TENSOR_ACTIVE", node) == []


@pytest.mark.parametrize(
    ("devices", "instances"),
    [("f", ["2", "9"]), ("g", [None]), ("g:0,2-3", []), ("g:0-1+i", [None, "2", "9"])],
)
def test_the_device_list_selects_boards_and_instances(families, devices, instances):
    found = series(families(DCGM_EXPORTER_DEVICES_STR=devices), POWER, snapshot(MIG))
    assert [labels.get("GPU_I_ID") for labels, _ in found] == instances


def test_the_last_xid_is_zero_only_on_a_gpu_that_is_watched(families):
    name = "DCGM_FI_DEV_XID_ERRORS"
    made = families(name)
    lost = replace(GPU, nvml=SourceState(Status.UNAVAILABLE), readings={})
    assert extras(made, name, snapshot()) == [("err_code=0 err_msg=No Error", 0)]
    assert extras(made, name, snapshot(lost)) == []
    assert extras(made, name, snapshot(replace(GPU, xid_sources=()))) == []
    lost = replace(lost, xids=(Xid(79, 1, 20.0), Xid(119, 1, 10.0)))
    assert [value for _, value in series(made, name, snapshot(lost))] == [79]


def test_a_health_watch_passes_only_where_it_was_judged_and_shows_its_worst_reason(families):
    def watches(**changes):
        name, device = "DCGM_EXP_GPU_HEALTH_STATUS", replace(GPU, **changes)
        device = replace(device, health=HealthJudge().judge(device, (), now=0))
        found = series(families(name), name, snapshot(device))
        return {one["health_watch"]: (one["health_error_code"], value) for one, value in found}

    passes = ("DCGM_FR_OK", 0)
    assert watches() == {"DRIVER": passes}
    sick = {"clock_events_mask": 0x40, "ecc_uncorrected_errors": 1, "row_remap_failed": 1}
    assert watches(readings=sick) == {
        "DRIVER": passes,
        "POWER": passes,
        "THERMAL": ("DCGM_FR_CLOCK_THROTTLE_THERMAL", 10),
        "MEM": ("DCGM_FR_ROW_REMAP_FAILURE", 20),
    }
    assert watches(nvml=reasons.MISSING, readings={}) == {"DRIVER": ("DCGM_FR_UNKNOWN", 20)}
    assert watches(nvml=reasons.PAUSED, readings={}) == {}


def test_xids_leave_the_window_but_not_the_total(families):
    count, total = "DCGM_EXP_XID_ERRORS_COUNT", "DCGM_EXP_XID_ERRORS_TOTAL"
    made = families(count, total, DCGM_EXPORTER_XID_COUNT_WINDOW_SIZE="60000")

    def at(now, times, last):
        return snapshot(replace(GPU, xids=(Xid(31, times, last),)), at=now)

    assert extras(made, count, at(10, 2, 5)) == [("window_size_in_ms=60000 xid=31", 2)]
    assert extras(made, count, at(50, 3, 45)) == [("window_size_in_ms=60000 xid=31", 3)]
    assert extras(made, count, at(90, 3, 45)) == [("window_size_in_ms=60000 xid=31", 1)]
    assert extras(made, count, at(200, 3, 45)) == [("window_size_in_ms=60000", 0)]
    assert extras(made, total, at(200, 3, 45)) == [("xid=31", 3)]


def test_clock_events_are_counted_by_sighting_and_by_beginning(families):
    count, total = "DCGM_EXP_CLOCK_EVENTS_COUNT", "DCGM_EXP_CLOCK_EVENTS_TOTAL"
    made = families(count, total)
    for now, mask in enumerate([0x20, 0x20, 0, 0x20]):
        node = snapshot(replace(GPU, readings={"clock_events_mask": mask}), at=now)
        seen, begun = extras(made, count, node), extras(made, total, node)
    assert seen == [("clock_event=sw_thermal window_size_in_ms=300000", 3)]
    assert begun == [("clock_event=sw_thermal", 2)]
