"""The driver and the devices. Each row of the table of readings is a key of a device."""

from collections.abc import Mapping, Sequence
from typing import Annotated, Any

from msgspec import Struct

from gpuvitals.devices.health.model import HEALTH_STATES, XID_SOURCES, Health, Xid
from gpuvitals.devices.health.throttle import REASON_BITS, active_reasons
from gpuvitals.devices.health.xid_catalogue import SEVERITIES, describe
from gpuvitals.devices.model import Device, Driver, MigInstance, Process, SourceState, Status
from gpuvitals.devices.readings import MIG_READINGS, READINGS, Reading
from gpuvitals.json_api.owners import OwnerJson, owner_record
from gpuvitals.json_api.records import Json, copy_as, doc, one_of, with_keys
from gpuvitals.workloads.model import NOBODY, Ownership


def _state_keys(prefix: str) -> dict[str, Any]:
    return {
        f"{prefix}status": Annotated[str, one_of(status.value for status in Status)],
        f"{prefix}reason": Annotated[str | None, doc("Why it is Unavailable, and the remedy.")],
        f"{prefix}reason_code": Annotated[str | None, doc("The same as a short code.")],
        f"{prefix}fault": Annotated[bool, doc("False where it works or was skipped on purpose.")],
    }


def _state(prefix: str, state: SourceState) -> Json:
    return {
        f"{prefix}status": state.status.value,
        f"{prefix}reason": state.detail,
        f"{prefix}reason_code": state.reason,
        f"{prefix}fault": state.fault,
    }


def _reading_keys(readings: Sequence[Reading]) -> dict[str, Any]:
    sizes = {row.key for row in readings if row.key.endswith("_bytes") and row.calls}
    return {
        row.key: Annotated[(int if row.key in sizes else float) | None, doc(row.help)]
        for row in readings
    }


def _readings(readings: Sequence[Reading], source: Device | MigInstance) -> Json:
    return {row.key: source.readings.get(row.key) for row in readings}


@with_keys(_state_keys(""))
class DriverJson(Struct):
    version: Annotated[str | None, doc("The version of the kernel driver.")]
    nvml_version: Annotated[str | None, doc("The version of the NVML library.")]
    cuda_version: Annotated[str | None, doc("The newest CUDA that the driver supports.")]


class HealthReasonJson(Struct):
    code: Annotated[str, doc("As in the metrics.")]
    state: Annotated[str, one_of(HEALTH_STATES)]
    detail: Annotated[str, doc("What is wrong, and the remedy.")]
    links: Annotated[Sequence[int], doc("The NVLinks at fault, where they are known.")] = ()


class HealthJson(Struct):
    state: Annotated[str, one_of(HEALTH_STATES)]
    reasons: Annotated[list[HealthReasonJson], doc("The worst first.")]


class XidJson(Struct):
    code: Annotated[int, doc("The XID.")]
    count: Annotated[int, doc("How often it was seen.")]
    last_seen_unix_ms: Annotated[int, doc("When it last happened.")]
    severity: Annotated[str, one_of(SEVERITIES)]
    meaning: Annotated[str, doc("What it means.")]
    action: Annotated[str, doc("What to do.")]


@with_keys(_reading_keys(MIG_READINGS))
class InstanceJson(Struct):
    gpu_instance: Annotated[int, doc("NVML's id of the GPU instance.")]
    profile: Annotated[str, doc("Such as 1g.10gb.")]
    uuids: Annotated[Sequence[str], doc("One for each of its compute instances.")]


class NvLinkJson(Struct):
    link: Annotated[int, doc("As `nvidia-smi nvlink` numbers it.")]
    up: Annotated[bool, doc("A link that has no cable or bridge is down.")]
    errors: Annotated[Mapping[str, float], doc("Counts by kind, which depends on the generation.")]
    bytes_per_second: Annotated[Mapping[str, float], doc("Under `tx` and `rx`, where measured.")]


class ProcessJson(Struct):
    pid: Annotated[int, doc("As the driver reports it, normally in the host's namespace.")]
    memory_bytes: Annotated[int | None, doc("GPU memory that it holds.")]
    peak_bytes: Annotated[int | None, doc("The most that it was seen to hold.")]
    sm_utilization_pct: Annotated[float | None, doc("Share of the time in which it ran kernels.")]
    gpu_instance: Annotated[int | None, doc("The MIG instance that it runs in.")]
    owner: OwnerJson


@with_keys(_state_keys("cuda_") | _state_keys("nvml_") | _reading_keys(READINGS))
class DeviceJson(Struct):
    index: Annotated[int, doc("NVML's index.")]
    uuid: Annotated[str | None, doc("Null for a GPU that has never answered.")]
    name: Annotated[str | None, doc("The product name.")]
    pci_bus_id: Annotated[str | None, doc("As nvidia-smi spells it.")]
    device_ordinal: Annotated[int | None, doc("CUDA's ordinal, where CUDA sees the device.")]
    cuda_free_bytes: Annotated[int | None, doc("From cuMemGetInfo.")]
    cuda_total_bytes: Annotated[int | None, doc("From cuMemGetInfo.")]
    cuda_sampled_at_unix_ms: Annotated[int | None, doc("When cuMemGetInfo was called.")]
    sampled_at_unix_ms: Annotated[int | None, doc("When NVML was read.")]
    absent: Annotated[dict[str, str], doc("Why each null reading of a working GPU is null.")]
    health: Annotated[HealthJson | None, doc("Null where nothing is known.")]
    throttle_reasons: Annotated[
        list[Annotated[str, one_of(REASON_BITS)]] | None, doc("Why clocks are lowered now.")
    ]
    xids: Annotated[list[XidJson], doc("One for each code seen.")]
    xid_sources: Annotated[
        Sequence[Annotated[str, one_of(XID_SOURCES)]], doc("What watches this GPU for XIDs.")
    ]
    mig_instances: Annotated[list[InstanceJson], doc("Empty unless the GPU is in MIG mode.")]
    nvlinks: Annotated[list[NvLinkJson], doc("Empty where the driver tells nothing of them.")]
    owners: Annotated[list[OwnerJson], doc("Everyone who holds or uses the GPU.")]
    processes: Annotated[list[ProcessJson] | None, doc("Null where the list could not be read.")]


def driver_record(driver: Driver) -> DriverJson:
    versions = (driver.version or None, driver.nvml_version or None, driver.cuda_version or None)
    return DriverJson(*versions, **_state("", driver.state))


def device_record(device: Device, ownership: Ownership) -> DeviceJson:
    memory, processes, instances = device.cuda_memory, device.processes, device.instances
    throttling_known = "clock_events_mask" in device.readings
    return DeviceJson(
        index=device.index,
        uuid=device.uuid or None,
        name=device.name or None,
        pci_bus_id=device.pci_bus_id or None,
        device_ordinal=device.cuda_ordinal,
        cuda_free_bytes=memory.free_bytes if memory else None,
        cuda_total_bytes=memory.total_bytes if memory else None,
        cuda_sampled_at_unix_ms=int(memory.read_at * 1000) if memory else None,
        sampled_at_unix_ms=None if device.sampled_at is None else int(device.sampled_at * 1000),
        absent=dict(device.absent),
        health=_health(device.health) if device.health else None,
        throttle_reasons=list(active_reasons(device.readings)) if throttling_known else None,
        xids=[_xid(xid) for xid in device.xids],
        xid_sources=device.xid_sources,
        mig_instances=[copy_as(InstanceJson, i, **_readings(MIG_READINGS, i)) for i in instances],
        nvlinks=[NvLinkJson(n.link, n.up, n.errors, n.bytes_per_second) for n in device.nvlinks],
        owners=[owner_record(owner) for owner in ownership.of_device.get(device.uuid, ())],
        processes=None if processes is None else [_process(p, ownership) for p in processes],
        **_state("cuda_", device.cuda),
        **_state("nvml_", device.nvml),
        **_readings(READINGS, device),
    )


def _health(health: Health) -> HealthJson:
    return HealthJson(health.state, [copy_as(HealthReasonJson, each) for each in health.reasons])


def _xid(xid: Xid) -> XidJson:
    last_seen = int(xid.last_seen_at * 1000)
    return XidJson(xid.code, xid.count, last_seen, **describe(xid.code, xid.severity)._asdict())


def _process(process: Process, ownership: Ownership) -> ProcessJson:
    owner = owner_record(ownership.of_process.get(process.pid, NOBODY))
    return copy_as(ProcessJson, process, owner=owner)
