"""One reading of one GPU, for programs."""

from dataclasses import dataclass, fields
from typing import Any, Literal

from msgspec.structs import asdict

from gpuvitals.devices import reasons
from gpuvitals.devices.model import DISABLED, Device, Status
from gpuvitals.json_api.devices import device_record
from gpuvitals.sampling.assembly import device_sampler
from gpuvitals.sampling.snapshot import Snapshot
from gpuvitals.settings import Settings


@dataclass(frozen=True)
class DeviceTelemetrySnapshot:
    """The fields mean what the same keys mean in the JSON. One that was not measured is None."""

    device_ordinal: int
    cuda_status: Status
    cuda_reason: str | None
    cuda_free_bytes: int | None
    cuda_total_bytes: int | None
    nvml_status: Status
    nvml_reason: str | None
    nvml_used_bytes: int | None
    nvml_free_bytes: int | None
    nvml_reserved_bytes: int | None
    nvml_total_bytes: int | None
    gpu_utilization_pct: int | None
    memory_utilization_pct: int | None
    temperature_celsius: float | None
    power_watts: float | None
    sampled_at_unix_ms: int | None
    index: int | None
    uuid: str | None
    name: str | None


def sample_device(
    device_ordinal: int = 0,
    *,
    cuda_memory: Literal["auto", "hold", "off"] = "auto",
    timeout: float = 5.0,
) -> DeviceTelemetrySnapshot:
    """Reads the GPU with this CUDA ordinal, or, where CUDA cannot be asked, this NVML index.

    The driver is called from child processes, so a fault or a hang comes back as a status and
    this process gets no CUDA context. `cuda_memory` is `--cuda.memory`, for this call only, and
    `timeout` is `--sample.timeout` in seconds.
    """
    if isinstance(device_ordinal, bool) or not isinstance(device_ordinal, int):
        raise TypeError(f"device_ordinal must be an int, not {type(device_ordinal).__name__}")
    if device_ordinal < 0:
        raise ValueError(f"device_ordinal must not be negative, but is {device_ordinal}")
    if cuda_memory not in ("auto", "hold", "off"):
        raise ValueError(f"cuda_memory must be auto, hold or off, not {cuda_memory!r}")
    if not timeout > 0:
        raise ValueError(f"timeout must be positive, but is {timeout}")

    settings = Settings(cuda_memory=cuda_memory, sample_timeout=timeout)
    with device_sampler(settings, device_ordinal) as sampler:
        sampler.wait_ready()
        snapshot = sampler.latest
    device = _find(snapshot, device_ordinal)
    shown = device or _absent(snapshot, device_ordinal, settings)
    values: dict[str, Any] = asdict(device_record(shown, snapshot.ownership)) | {
        "device_ordinal": device_ordinal,
        "cuda_status": shown.cuda.status,
        "nvml_status": shown.nvml.status,
        "index": device.index if device else None,
    }
    return DeviceTelemetrySnapshot(
        **{field.name: values[field.name] for field in fields(DeviceTelemetrySnapshot)}
    )


def _find(snapshot: Snapshot, ordinal: int) -> Device | None:
    devices = snapshot.devices
    if any(d.cuda_ordinal is not None or d.cuda.reason == "not_visible" for d in devices):
        return next((device for device in devices if device.cuda_ordinal == ordinal), None)
    return next((device for device in devices if device.index == ordinal), None)


def _absent(snapshot: Snapshot, ordinal: int, settings: Settings) -> Device:
    no_such_gpu = reasons.skip("not_visible", f"there is no GPU with CUDA ordinal {ordinal}")
    nvml = no_such_gpu if snapshot.driver.state.available else snapshot.driver.state
    cuda = DISABLED if settings.cuda_memory == "off" else no_such_gpu
    return Device(ordinal, "", nvml=nvml, cuda=cuda)
