"""The driver and the devices as JSON, each beside its schema."""

from collections.abc import Sequence
from typing import Any

from gpuvitals.devices.model import Device, Driver, MigInstance, Process, SourceState, Status
from gpuvitals.devices.readings import MIG_READINGS, READINGS, Reading
from gpuvitals.json_api.health import HEALTH_PROPERTIES, health_json
from gpuvitals.json_api.shapes import Schema, array, nullable, record, value
from gpuvitals.workloads.model import NOBODY, OWNER_SCHEMA, Ownership


def _state_json(prefix: str, state: SourceState) -> dict[str, Any]:
    return {
        f"{prefix}status": state.status.value,
        f"{prefix}reason": state.detail,
        f"{prefix}reason_code": state.reason,
        f"{prefix}fault": state.fault,
    }


def _state_schema(prefix: str) -> dict[str, Schema]:
    return {
        f"{prefix}status": {"enum": [status.value for status in Status]},
        f"{prefix}reason": nullable("string", "Why it is Unavailable, and the remedy."),
        f"{prefix}reason_code": nullable("string", "The same as a short code."),
        f"{prefix}fault": value("boolean", "False where it works or was skipped on purpose."),
    }


def driver_json(driver: Driver) -> dict[str, Any]:
    return {
        **_state_json("", driver.state),
        "version": driver.version or None,
        "nvml_version": driver.nvml_version or None,
        "cuda_version": driver.cuda_version or None,
    }


DRIVER_SCHEMA = record(
    {
        **_state_schema(""),
        "version": nullable("string", "Of the kernel driver."),
        "nvml_version": nullable("string", "Of the NVML library."),
        "cuda_version": nullable("string", "The newest CUDA that the driver supports."),
    }
)


def _process_json(process: Process, ownership: Ownership) -> dict[str, Any]:
    return {
        "pid": process.pid,
        "memory_bytes": process.memory_bytes,
        "peak_bytes": process.peak_bytes,
        "sm_utilization_pct": process.sm_utilization_pct,
        "gpu_instance": process.gpu_instance,
        "owner": ownership.of_process.get(process.pid, NOBODY).to_json(),
    }


_PROCESS_SCHEMA = record(
    {
        "pid": value("integer", "As the driver reports it, normally in the host's namespace."),
        "memory_bytes": nullable("integer", "GPU memory that it holds."),
        "peak_bytes": nullable("integer", "The most that it was seen to hold."),
        "sm_utilization_pct": nullable("number", "Share of the time in which it ran kernels."),
        "gpu_instance": nullable("integer", "The MIG instance that it runs in."),
        "owner": OWNER_SCHEMA,
    }
)


def _readings_schema(readings: Sequence[Reading]) -> dict[str, Schema]:
    return {
        reading.key: nullable(
            "integer" if reading.key.endswith("_bytes") and reading.calls else "number",
            reading.help,
        )
        for reading in readings
    }


def _instance_json(instance: MigInstance) -> dict[str, Any]:
    return {
        "gpu_instance": instance.gpu_instance,
        "profile": instance.profile,
        "uuids": list(instance.uuids),
        **{reading.key: instance.readings.get(reading.key) for reading in MIG_READINGS},
    }


_INSTANCE_SCHEMA = record(
    {
        "gpu_instance": value("integer", "NVML's id of the GPU instance."),
        "profile": value("string", "Such as 1g.10gb."),
        "uuids": array({"type": "string"}, "One for each of its compute instances."),
        **_readings_schema(MIG_READINGS),
    }
)


def device_json(device: Device, ownership: Ownership) -> dict[str, Any]:
    memory, processes = device.cuda_memory, device.processes
    return {
        "index": device.index,
        "uuid": device.uuid or None,
        "name": device.name or None,
        "pci_bus_id": device.pci_bus_id or None,
        "device_ordinal": device.cuda_ordinal,
        **_state_json("cuda_", device.cuda),
        "cuda_free_bytes": memory and memory.free_bytes,
        "cuda_total_bytes": memory and memory.total_bytes,
        "cuda_sampled_at_unix_ms": memory and int(memory.read_at * 1000),
        **_state_json("nvml_", device.nvml),
        "sampled_at_unix_ms": device.sampled_at and int(device.sampled_at * 1000),
        **{reading.key: device.readings.get(reading.key) for reading in READINGS},
        "absent": dict(device.absent),
        **health_json(device),
        "mig_instances": [_instance_json(instance) for instance in device.instances],
        "owners": [owner.to_json() for owner in ownership.of_device.get(device.uuid, ())],
        "processes": None
        if processes is None
        else [_process_json(p, ownership) for p in processes],
    }


DEVICE_SCHEMA = record(
    {
        "index": value("integer", "NVML's index."),
        "uuid": nullable("string", "Null for a GPU that has never answered."),
        "name": nullable("string", "The product name."),
        "pci_bus_id": nullable("string", "As nvidia-smi spells it."),
        "device_ordinal": nullable("integer", "CUDA's ordinal, where CUDA sees the device."),
        **_state_schema("cuda_"),
        "cuda_free_bytes": nullable("integer", "From cuMemGetInfo."),
        "cuda_total_bytes": nullable("integer", "From cuMemGetInfo."),
        "cuda_sampled_at_unix_ms": nullable("integer", "When cuMemGetInfo was called."),
        **_state_schema("nvml_"),
        "sampled_at_unix_ms": nullable("integer", "When NVML was read."),
        **_readings_schema(READINGS),
        "absent": {
            **value("object", "Why each null reading of a working GPU is null, by key."),
            "additionalProperties": {"type": "string"},
        },
        **HEALTH_PROPERTIES,
        "mig_instances": array(_INSTANCE_SCHEMA, "Empty unless the GPU is in MIG mode."),
        "owners": array(OWNER_SCHEMA, "Everyone who holds or uses the GPU."),
        "processes": {
            **nullable("array", "Null where the list could not be read."),
            "items": _PROCESS_SCHEMA,
        },
    }
)
