"""The driver and each GPU, as the exporter itself would see them."""

from collections.abc import Iterator
from dataclasses import replace

from gpuvitals.devices import reasons
from gpuvitals.devices.cuda.monitor import NOT_VISIBLE, CudaMonitor
from gpuvitals.devices.health.model import HealthReason
from gpuvitals.devices.model import Device, Driver, SourceState
from gpuvitals.devices.node import LocalNode
from gpuvitals.devices.nvml.messages import NOT_SUPPORTED, OUT_OF_RANGE, PID_NAMESPACE
from gpuvitals.doctor.findings import Finding, broken, note, ok, warning
from gpuvitals.doctor.node import check_node
from gpuvitals.node.monitor import live_node_monitor
from gpuvitals.sampling.assembly import QUICK_INTERVAL, settled_snapshot
from gpuvitals.sampling.sampler import Sampler
from gpuvitals.settings import Settings

_SECONDS_TO_START = 30.0
_REPORT = "Please report it, with the output of `gpuvitals capture`."
_RESET = "Drain the GPU and reset it; if the fault returns, have the board checked."
# For the reasons whose own sentence does not end in a remedy.
_REMEDIES = {
    "hung": "Look for XID 119 or 120 in `dmesg`, drain the node and reboot it. If the driver is "
    "only slow to start, turn on persistence mode or raise --sample.timeout.",
    "pending": "The machine or its driver is very slow. Try again, with a longer --sample.timeout.",
    "crashed": f"Check that the driver's libraries all have one version. {_REPORT}",
    "worker_failed": "Reinstall gpuvitals with its dependencies. If that fails, please report it.",
    "no_permission": "Add this user to the group that owns /dev/nvidia*, often `video`.",
    "blocked": "Start the container with the NVIDIA runtime, or allow the devices in its cgroup.",
}
_HEALTH_REMEDIES = {
    "thermal_slowdown": "Check the room, the fans and the heat sink.",
    "power_brake": "Check the power supplies and their feeds.",
    "hardware_slowdown": "Check the cooling and the power supplies.",
    "fabric_unhealthy": "Check that nvidia-fabricmanager runs, in the driver's version.",
    **dict.fromkeys(
        ("row_remap_failed", "memory_unrepairable", "sram_threshold_exceeded"),
        "Take the GPU out of service and contact the vendor.",
    ),
}
# The details of these end in a remedy of their own.
_WITH_A_REMEDY = (
    *("critical_xid", "warning_xid", "nvlink_down", "nvlink_errors", "memory_worn"),
    *("pcie_narrow", "pcie_slow", "pcie_errors"),
)
_PRIVILEGE_REMEDY = (
    "Run as root. In MIG mode a container must be privileged (the chart's "
    "migMonitoring=privileged), and be made anew after the GPU is repartitioned."
)
_CUDA_REMEDY = (
    "Check that libcuda.so.1 is installed and nvidia_uvm is loaded; a container needs "
    "NVIDIA_DRIVER_CAPABILITIES=compute,utility. --cuda.memory=off does without CUDA."
)


def check_gpus(settings: Settings) -> Iterator[Finding]:
    # As inside `run`, no CUDA context is opened: a check must not take a GPU's memory.
    settings = replace(
        settings,
        embedded=True,
        cuda_memory="off" if settings.cuda_memory == "off" else "auto",
        sample_interval=QUICK_INTERVAL,
    )
    cuda = None if settings.cuda_memory == "off" else CudaMonitor(settings)
    gpus = LocalNode(settings)
    node = live_node_monitor(settings, gpus.hardware_log)
    with Sampler(settings, gpus, cuda=cuda, node=node) as sampler:
        sampler.wait_ready(_SECONDS_TO_START + 3 * settings.sample_timeout)
        snapshot, cuda_state = settled_snapshot(sampler), cuda.state if cuda else None
    yield _driver(snapshot.driver, len(snapshot.devices))
    if snapshot.driver.state.available:
        yield _cuda(cuda_state)
        told: dict[tuple[str, ...], str] = {}
        for device in snapshot.devices:
            yield from _gpu(device, told, cuda_works=bool(cuda_state and cuda_state.available))
    yield from check_node(snapshot, settings.sysfs)


def _fault(subject: str, state: SourceState) -> Finding:
    detail, remedy = state.detail or "", _REMEDIES.get(state.reason or "")
    if remedy:
        return broken(subject, detail, remedy)
    return broken(subject, (state.reason or "").replace("_", " "), detail)


def _driver(driver: Driver, gpus: int) -> Finding:
    if driver.state is reasons.PAUSED:
        return warning("driver", "not checked while the pause file exists", "Remove the file.")
    if not driver.state.available:
        return _fault("driver", driver.state)
    versions = (
        f"{driver.version or 'of unknown version'}, NVML {driver.nvml_version or 'unknown'}, "
        f"for CUDA up to {driver.cuda_version or 'unknown'}"
    )
    if gpus == 0:
        remedy = (
            "In a container, set NVIDIA_VISIBLE_DEVICES=all. On a host, check `lspci -d 10de:` "
            "and `dmesg`. `gpuvitals demo` needs no GPU."
        )
        return broken("driver", f"{versions}, but it shows no GPU", remedy)
    return ok("driver", versions)


def _cuda(state: SourceState | None) -> Finding:
    if state is None:
        return note("CUDA", "switched off by --cuda.memory=off")
    if state.available:
        return ok("CUDA", "the library loads and starts; no context was opened")
    return broken("CUDA", state.detail or "", _CUDA_REMEDY)


def _gpu(device: Device, told: dict[tuple[str, ...], str], cuda_works: bool) -> Iterator[Finding]:
    """`told` holds the first GPU to lack each set of readings, so that its twins are brief."""
    subject = f"GPU {device.index}"
    if not device.nvml.available:
        yield _fault(f"{subject} {device.pci_bus_id}".strip(), device.nvml)
        return
    summary = f"{device.name}, {device.uuid}, {len(device.readings)} readings"
    if links := device.nvlinks:
        summary += f", {sum(link.up for link in links)} of {len(links)} NVLinks up"
    yield ok(subject, summary)
    for ailment in device.health.reasons if device.health else ():
        yield _ailment(subject, ailment)
    if cuda_works and device.cuda is NOT_VISIBLE:
        yield warning(subject, "CUDA does not list it", "Unset CUDA_VISIBLE_DEVICES.")

    def absent(reason: str) -> tuple[str, ...]:
        return tuple(sorted(key for key, why in device.absent.items() if why == reason))

    if unsupported := absent(NOT_SUPPORTED):
        first = told.setdefault(unsupported, subject)
        listed = ", ".join(unsupported) if first == subject else f"the same as {first}"
        yield note(subject, f"not supported: {listed}")
    for reason, text, remedy in (
        ("no_permission", "refused", _PRIVILEGE_REMEDY),
        (OUT_OF_RANGE, "impossible values dropped", _REPORT),
        (PID_NAMESPACE, "hidden by this pid namespace", "Use `hostPID` or `--pid=host`."),
        ("driver_error", "the driver failed to read", f"Check `dmesg`. {_REPORT}"),
    ):
        if keys := absent(reason):
            yield warning(subject, f"{text}: {', '.join(keys)}", remedy)


def _ailment(subject: str, reason: HealthReason) -> Finding:
    text, remedy = reason.detail, _HEALTH_REMEDIES.get(reason.code, _RESET)
    if reason.code in _WITH_A_REMEDY:
        text, _, remedy = reason.detail.partition(". ")
    return (broken if reason.state == "failed" else warning)(subject, text, remedy)
