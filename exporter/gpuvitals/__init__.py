"""A Prometheus exporter for NVIDIA GPUs and the PyTorch jobs that run on them."""

# Jobs and driver workers import this package too, so its names load on first use.
TYPE_CHECKING = False
if TYPE_CHECKING:
    from gpuvitals.api import DeviceTelemetrySnapshot, sample_device
    from gpuvitals.devices.model import Status
    from gpuvitals.probe import watch
    from gpuvitals.probe.marks import phase, step

__version__ = "0.1.0"
__all__ = ["DeviceTelemetrySnapshot", "Status", "phase", "sample_device", "step", "watch"]

_HOMES = {
    "DeviceTelemetrySnapshot": "gpuvitals.api",
    "Status": "gpuvitals.devices.model",
    "phase": "gpuvitals.probe.marks",
    "sample_device": "gpuvitals.api",
    "step": "gpuvitals.probe.marks",
    "watch": "gpuvitals.probe",
}


def __getattr__(name: str) -> object:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    globals()[name] = value = getattr(__import__(_HOMES[name], fromlist=[name]), name)
    return value
