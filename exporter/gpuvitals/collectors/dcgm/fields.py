"""The DCGM fields that we can supply, under every name that they have had."""

from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import NamedTuple

from gpuvitals.devices.model import Device, Driver, NvLink
from gpuvitals.sampling.snapshot import Snapshot

_MIB = 2**20
_LINKS = 18  # DCGM has fields for this many.

Readings = Mapping[str, float]
Read = Callable[[Readings], float | None]


class Field(NamedTuple):
    """A number, a text (for `label` rows), or an `event` that `events.History` computes."""

    name: str
    kind: str
    help: str
    number: Read | None = None
    text: Callable[[Driver, Device], str] | None = None
    event: str = ""
    derived: Callable[[Snapshot, Device], float | None] | None = None  # A number, but no reading.

    def number_for(self, snapshot: Snapshot, device: Device, readings: Readings) -> float | None:
        if self.derived:
            return self.derived(snapshot, device)
        return self.number(readings) if self.number else None


def _key(key: str, times: float = 1, per: float = 1, *, whole: bool = False) -> Read:
    def read(readings: Readings) -> float | None:
        if (value := readings.get(key)) is None:
            return None
        # Rounding undoes the float error of the way to base units and back.
        return round(value * times / per) if whole else value * times / per

    return read


def _nvlink_bytes_per_second(readings: Readings) -> float | None:
    sent, received = (readings.get(f"nvlink_{way}_bytes_per_second") for way in ("tx", "rx"))
    return None if sent is None or received is None else sent + received


def _nvlink_bandwidth(readings: Readings) -> float | None:
    rate = _nvlink_bytes_per_second(readings)
    return None if rate is None else int(rate / 1024 / 1000)  # DCGM divides KiB by 1000.


def _used_ratio(readings: Readings) -> float | None:
    used, total = readings.get("nvml_used_bytes"), readings.get("nvml_total_bytes")
    usable = total - readings.get("nvml_reserved_bytes", 0) if total else 0
    return used / usable if used is not None and usable > 0 else None


class _Row(NamedTuple):
    """One quantity. Names lack `DCGM_FI_`; `new` is its name from 4.9, or empty for the same."""

    classic: str
    new: str
    kind: str
    what: str
    in_classic_unit: Read
    in_new_unit: Read
    units: tuple[str, str] = ("", "")


def _plain(classic: str, new: str, key: str, what: str, kind: str = "gauge") -> _Row:
    return _Row(classic, new, kind, what, _key(key), _key(key))


def _count(classic: str, new: str, key: str, what: str) -> _Row:
    return _plain(classic, new, key, what, "counter")


def _percent(classic: str, new: str, key: str, what: str) -> _Row:
    units = ("percent", "0 to 1")
    return _Row(
        f"DEV_{classic}", f"DEV_{new}_RATIO", "gauge", what, _key(key), _key(key, per=100), units
    )


def _clock(classic: str, new: str, key: str, what: str) -> _Row:
    key = f"{key}_clock_hertz"
    reads = _key(key, per=1e6, whole=True), _key(key)
    return _Row(
        f"DEV_{classic}_CLOCK", f"DEV_{new}_CLOCK_HERTZ", "gauge", what, *reads, ("MHz", "Hz")
    )


def _memory(classic: str, new: str, what: str) -> _Row:
    key = f"nvml_{classic.lower()}_bytes"

    def mebibytes(readings: Readings) -> float | None:
        return readings[key] // _MIB if key in readings else None

    names = f"DEV_FB_{classic}", f"DEV_FB_{new}_BYTES"
    return _Row(*names, "gauge", what, mebibytes, _key(key), ("MiB", "bytes"))


def _bar1(classic: str, new: str, what: str) -> _Row:
    def in_bytes(readings: Readings) -> float | None:
        total, used = readings.get("bar1_total_bytes"), readings.get("bar1_used_bytes")
        if total is None or used is None:
            return None
        return {"TOTAL": total, "USED": used, "FREE": total - used}[classic]

    def mebibytes(readings: Readings) -> float | None:
        return None if (size := in_bytes(readings)) is None else size // _MIB

    names = f"DEV_BAR1_{classic}", f"DEV_BAR1_{new}_BYTES"
    return _Row(*names, "gauge", what, mebibytes, in_bytes, ("MiB", "bytes"))


def _pcie_throughput(way: str, what: str) -> _Row:
    read = _key(f"pcie_{way}_bytes_per_second", per=1024, whole=True)
    return _Row(f"DEV_PCIE_{way.upper()}_THROUGHPUT", "", "gauge", what, read, read, ("KiB/s",) * 2)


def _violation(classic: str, new: str, key: str) -> _Row:
    names = f"DEV_{classic}_VIOLATION", f"DEV_GPU_{new}_THROTTLE_SECONDS_TOTAL"
    what = f"Time with clocks held down for this reason: {key.replace('_', ' ')}"
    key = f"throttle_{key}_seconds"
    return _Row(*names, "counter", what, _key(key, 1e9, whole=True), _key(key), ("ns", "seconds"))


def _event_time(name: str, key: str) -> _Row:
    row = _violation("", "", key)
    name = f"DEV_CLOCKS_EVENT_REASON_{name}_NS"
    return row._replace(classic=name, new="", in_new_unit=row.in_classic_unit, units=("ns", "ns"))


def _link_errors(classic: str, new: str, kind: str, what: str) -> _Row:
    names = f"DEV_NVLINK_{classic}", f"DEV_NVLINK_{new}_TOTAL"
    return _count(*names, f"nvlink_{kind}_errors", f"{what} on all NVLinks")


def _nvlink_errors(name: str, what: str) -> _Row:
    return _link_errors(f"{name}_ERROR_COUNT_TOTAL", f"{name}_ERROR", name.lower(), what)


def _activity(classic: str, new: str, key: str, what: str) -> _Row:
    read = _key(f"{key}_pct", per=100)
    return _Row(f"PROF_{classic}", f"PROF_{new}_RATIO", "gauge", what, read, read, ("0 to 1",) * 2)


def _traffic(link: str, way: str) -> _Row:
    what = f"Bytes a second {'sent' if way == 'tx' else 'received'} over {link}"
    return _plain(
        f"PROF_{link}_{way}_BYTES".upper(), "", f"{link}_{way}_bytes_per_second".lower(), what
    )


# fmt: off
_DEFAULT_ROWS = (
    _clock("SM", "SM", "sm", "Clock of the multiprocessors"),
    _clock("MEM", "MEMORY", "memory", "Clock of the memory"),
    _plain("DEV_MEMORY_TEMP", "DEV_MEMORY_TEMP_CELSIUS", "memory_temperature_celsius",
           "Degrees Celsius of the memory"),
    _plain("DEV_GPU_TEMP", "DEV_GPU_TEMP_CELSIUS", "temperature_celsius",
           "Degrees Celsius of the die"),
    _plain("DEV_POWER_USAGE", "DEV_BOARD_POWER_WATTS", "power_watts", "Watts that the board draws"),
    _Row("DEV_TOTAL_ENERGY_CONSUMPTION", "DEV_GPU_ENERGY_JOULES_TOTAL", "counter",
         "Energy used since the driver was loaded",
         _key("energy_joules", 1000, whole=True), _key("energy_joules"), ("mJ", "J")),
    _count("DEV_PCIE_REPLAY_COUNTER", "DEV_PCIE_REPLAY_TOTAL", "pcie_replays",
           "PCIe packets sent again"),
    _percent("GPU_UTIL", "GPU_UTIL", "gpu_utilization_pct", "Time in which a kernel ran"),
    _percent("MEM_COPY_UTIL", "MEMORY_UTIL", "memory_utilization_pct",
             "Time in which memory was read or written"),
    _percent("ENC_UTIL", "ENC_UTIL", "encoder_utilization_pct", "Load of the video encoder"),
    _percent("DEC_UTIL", "DEC_UTIL", "decoder_utilization_pct", "Load of the video decoder"),
    _memory("FREE", "FREE", "Memory not in use"),
    _memory("USED", "USED", "Memory in use"),
    _memory("RESERVED", "RESERVED", "Memory that the driver keeps"),
    _Row("DEV_NVLINK_BANDWIDTH_TOTAL", "DEV_NVLINK_THROUGHPUT_BYTES_PER_SECOND", "gauge",
         "Traffic on all NVLinks, both ways",
         _nvlink_bandwidth, _nvlink_bytes_per_second, ("1000 KiB/s", "bytes/s")),
    _plain("DEV_VGPU_LICENSE_STATUS", "", "vgpu_licensed", "Whether a vGPU licence is held"),
    _count("DEV_UNCORRECTABLE_REMAPPED_ROWS", "DEV_ROW_REMAP_UNCORRECTABLE_TOTAL",
           "remapped_rows_uncorrected", "Rows replaced after uncorrectable errors"),
    _count("DEV_CORRECTABLE_REMAPPED_ROWS", "DEV_ROW_REMAP_CORRECTABLE_TOTAL",
           "remapped_rows_corrected", "Rows replaced after correctable errors"),
    _plain("DEV_ROW_REMAP_FAILURE", "DEV_ROW_REMAP_FAILED", "row_remap_failed",
           "Whether a row could not be replaced"),
    _activity("GR_ENGINE_ACTIVE", "GR_ENGINE_UTIL", "graphics_active", "Time with the engine busy"),
    _activity("PIPE_TENSOR_ACTIVE", "TENSOR_UTIL", "tensor_active", "Load of the tensor cores"),
    _activity("DRAM_ACTIVE", "DRAM_UTIL", "dram_active", "Memory bandwidth in use"),
    _traffic("PCIe", "tx"),
    _traffic("PCIe", "rx"),
)

_OPTIONAL_ROWS = (
    _memory("TOTAL", "CAPACITY", "Installed memory"),
    _Row("DEV_FB_USED_PERCENT", "DEV_FB_USED_RATIO", "gauge", "Usable memory in use",
         _used_ratio, _used_ratio, ("0 to 1",) * 2),
    _clock("VIDEO", "VIDEO", "video", "Clock of the video engines"),
    _clock("MAX_SM", "SM_MAX", "max_sm", "Highest clock of the multiprocessors"),
    _clock("MAX_MEM", "MEMORY_MAX", "max_memory", "Highest clock of the memory"),
    _plain("DEV_SLOWDOWN_TEMP", "DEV_GPU_TEMP_SLOWDOWN_CELSIUS", "slowdown_temperature_celsius",
           "Degrees Celsius at which the GPU slows down"),
    _plain("DEV_SHUTDOWN_TEMP", "DEV_GPU_TEMP_SHUTDOWN_CELSIUS", "shutdown_temperature_celsius",
           "Degrees Celsius at which the GPU shuts down"),
    _plain("DEV_GPU_MAX_OP_TEMP", "DEV_GPU_MAX_OP_TEMP_CELSIUS",
           "max_operating_temperature_celsius", "Degrees Celsius that the die may reach"),
    _plain("DEV_MEM_MAX_OP_TEMP", "DEV_MEMORY_MAX_OP_TEMP_CELSIUS",
           "memory_max_operating_temperature_celsius", "Degrees Celsius that the memory may reach"),
    _bar1("TOTAL", "CAPACITY", "Size of BAR1"),
    _bar1("USED", "USED", "BAR1 in use"),
    _bar1("FREE", "FREE", "BAR1 not in use"),
    _pcie_throughput("tx", "Sent over PCIe"),
    _pcie_throughput("rx", "Received over PCIe"),
    _plain("DEV_THRESHOLD_SRM", "DEV_SRAM_EXCEEDED", "sram_threshold_exceeded",
           "Whether on-chip memory has had too many errors"),
    _plain("DEV_MEMORY_UNREPAIRABLE_FLAG", "DEV_MEMORY_UNREPAIRABLE", "memory_unrepairable",
           "Whether the memory is beyond repair"),
    _plain("DEV_FABRIC_HEALTH_MASK", "", "fabric_health_mask", "NVML's health mask of the fabric"),
    _plain("DEV_FABRIC_HEALTH_SUMMARY", "", "fabric_health_summary",
           "NVML's health summary of the fabric"),
    _plain("DEV_GPU_TEMP_LIMIT", "DEV_GPU_TEMP_MARGIN_CELSIUS", "temperature_margin_celsius",
           "Degrees Celsius left before the GPU slows down"),
    _count("DEV_ECC_SBE_VOL_TOTAL", "", "ecc_corrected_errors",
           "Corrected ECC errors since the driver was loaded"),
    _count("DEV_ECC_DBE_VOL_TOTAL", "", "ecc_uncorrected_errors",
           "Uncorrected ECC errors since the driver was loaded"),
    _count("DEV_ECC_SBE_AGG_TOTAL", "", "ecc_lifetime_corrected_errors",
           "Corrected ECC errors in the board's life"),
    _count("DEV_ECC_DBE_AGG_TOTAL", "", "ecc_lifetime_uncorrected_errors",
           "Uncorrected ECC errors in the board's life"),
    _count("DEV_RETIRED_SBE", "DEV_PAGE_RETIRED_SBE_TOTAL", "retired_pages_corrected",
           "Pages retired after corrected errors"),
    _count("DEV_RETIRED_DBE", "DEV_PAGE_RETIRED_DBE_TOTAL", "retired_pages_uncorrected",
           "Pages retired after uncorrected errors"),
    _plain("DEV_RETIRED_PENDING", "DEV_PAGE_RETIRED_PENDING", "retired_pages_pending",
           "Whether a page waits to be retired"),
    _plain("DEV_ROW_REMAP_PENDING", "", "row_remap_pending", "Whether a row waits to be replaced"),
    _violation("POWER", "POWER", "power_cap"),
    _violation("THERMAL", "THERMAL", "thermal"),
    _violation("SYNC_BOOST", "SYNC_BOOST", "sync_boost"),
    _violation("BOARD_LIMIT", "LIMIT", "board_limit"),
    _violation("LOW_UTIL", "LOW_UTIL", "low_utilization"),
    _violation("RELIABILITY", "RELIABILITY", "reliability"),
    _nvlink_errors("CRC_FLIT", "Flow-control CRC errors"),
    _nvlink_errors("CRC_DATA", "Data CRC errors"),
    _nvlink_errors("REPLAY", "Replays"),
    _nvlink_errors("RECOVERY", "Recoveries"),
    _link_errors("ERROR_DL_CRC", "CRC_ERROR", "crc", "CRC errors"),
    _link_errors("ERROR_DL_REPLAY", "REPLAY", "replay", "Replays"),
    _link_errors("ERROR_DL_RECOVERY", "RECOVERY", "recovery", "Recoveries"),
    _link_errors("COUNT_LINK_RECOVERY_EVENTS", "RECOVERY_EVENT", "recovery", "Recoveries"),
    _link_errors("COUNT_RX_ERRORS", "RX_ERROR", "receive", "Packets received with errors"),
    _link_errors("COUNT_RX_SYMBOL_ERRORS", "RX_SYMBOL_ERROR", "symbol", "Symbol errors"),
    _Row("DEV_NVLINK_THROUGHPUT_TOTAL", "", "gauge", "Traffic on all NVLinks, both ways",
         _nvlink_bandwidth, _nvlink_bandwidth, ("1000 KiB/s",) * 2),
    _event_time("SW_POWER_CAP", "power_cap"),
    _event_time("SYNC_BOOST", "sync_boost"),
    _event_time("SW_THERM_SLOWDOWN", "sw_thermal"),
    _event_time("HW_THERM_SLOWDOWN", "hw_thermal"),
    _event_time("HW_POWER_BRAKE_SLOWDOWN", "hw_power_brake"),
    _plain("DEV_GET_GPU_RECOVERY_ACTION", "DEV_GPU_RECOVERY_ACTION", "recovery_action",
           "NVML's code of the recovery that the driver asks for"),
    _plain("DEV_CLOCK_THROTTLE_REASONS", "DEV_CLOCKS_EVENT_REASONS", "clock_events_mask",
           "NVML's bit mask of the reasons for the present clocks"),
    _plain("DEV_POWER_MGMT_LIMIT", "DEV_BOARD_POWER_LIMIT_REQUESTED_WATTS",
           "power_requested_limit_watts", "The power limit that was set, in watts"),
    _plain("DEV_ENFORCED_POWER_LIMIT", "DEV_BOARD_POWER_LIMIT_ENFORCED_WATTS", "power_limit_watts",
           "The power limit that is enforced, in watts"),
    _percent("FAN_SPEED", "FAN_SPEED", "fan_speed_pct", "Fan speed"),
    _plain("DEV_PSTATE", "DEV_GPU_PSTATE", "performance_state", "From 0, the fastest state, to 15"),
    _plain("DEV_PCIE_LINK_GEN", "", "pcie_link_generation", "Generation of the PCIe link"),
    _plain("DEV_PCIE_LINK_WIDTH", "", "pcie_link_width", "Lanes of the PCIe link"),
    _plain("DEV_PCIE_MAX_LINK_GEN", "", "pcie_link_max_generation", "Highest PCIe generation"),
    _plain("DEV_PCIE_MAX_LINK_WIDTH", "", "pcie_link_max_width", "Most PCIe lanes"),
    _plain("DEV_COMPUTE_MODE", "DEV_GPU_COMPUTE_MODE", "compute_mode", "NVML's compute mode"),
    _plain("DEV_MIG_MODE", "", "mig_enabled", "Whether MIG mode is on"),
    _activity("SM_ACTIVE", "SM_UTIL", "sm_active", "Multiprocessors with work"),
    _activity("SM_OCCUPANCY", "SM_OCCUPANCY", "sm_occupancy", "Warp slots in use"),
    _activity("PIPE_FP64_ACTIVE", "FP64_UTIL", "fp64_active", "Load of the FP64 units"),
    _activity("PIPE_FP32_ACTIVE", "FP32_UTIL", "fp32_active", "Load of the FP32 units"),
    _activity("PIPE_FP16_ACTIVE", "FP16_UTIL", "fp16_active", "Load of the FP16 units"),
    _traffic("NVLink", "tx"),
    _traffic("NVLink", "rx"),
)
# fmt: on

_TEXTS: dict[tuple[str, ...], Callable[[Driver, Device], str]] = {
    ("DRIVER_VERSION", "SYSTEM_DRIVER_VERSION"): lambda driver, _: driver.version,
    ("NVML_VERSION", "SYSTEM_NVML_VERSION"): lambda driver, _: driver.nvml_version,
    ("DEV_BRAND", "DEV_GPU_BRAND"): lambda _, device: device.brand,
    ("DEV_SERIAL", "DEV_BOARD_SERIAL"): lambda _, device: device.serial,
    ("DEV_VBIOS_VERSION",): lambda _, device: device.vbios,
    ("DEV_NAME", "DEV_GPU_NAME"): lambda _, device: device.name,
    ("DEV_UUID", "DEV_GPU_UUID"): lambda _, device: device.uuid,
    ("DEV_PCI_BUSID", "DEV_PCI_BUS_ID"): lambda _, device: device.pci_bus_id,
    ("DEV_MINOR_NUMBER", "DEV_GPU_MINOR_NUMBER"): lambda _, device: (
        "" if device.minor is None else str(device.minor)
    ),
}

_LAST_XID = ("DCGM_FI_DEV_XID_ERRORS", "DCGM_FI_DEV_XID_ERROR")
_EVENTS = (
    *((name, "gauge", "last_xid", "Code of the latest XID, else 0.") for name in _LAST_XID),
    ("DCGM_EXP_XID_ERRORS_COUNT", "gauge", "xid_count", "XIDs in the window."),
    ("DCGM_EXP_XID_ERRORS_TOTAL", "counter", "xid_total", "XIDs so far."),
    ("DCGM_EXP_CLOCK_EVENTS_COUNT", "gauge", "clock_count", "Recent scrapes that saw the event."),
    ("DCGM_EXP_CLOCK_EVENTS_TOTAL", "counter", "clock_total", "Times that the event began."),
    ("DCGM_EXP_GPU_HEALTH_STATUS", "gauge", "health", "0 passes, 10 warns and 20 fails."),
)


def _both_names(row: _Row) -> tuple[Field, Field]:
    def field(name: str, read: Read, unit: str) -> Field:
        return Field(f"DCGM_FI_{name}", row.kind, row.what + (f" ({unit})." if unit else "."), read)

    classic = field(row.classic, row.in_classic_unit, row.units[0])
    return classic, field(row.new or row.classic, row.in_new_unit, row.units[1])


def _gpu_count(snapshot: Snapshot, _: Device) -> float | None:
    return snapshot.driver.gpu_count if snapshot.driver.state.available else None


def _cuda_version(snapshot: Snapshot, _: Device) -> float | None:
    major, _dot, minor = snapshot.driver.cuda_version.partition(".")
    return int(major) * 1000 + int(minor) * 10 if major.isdecimal() and minor.isdecimal() else None


def _node_fields() -> Iterator[Field]:
    for name in ("DEV_COUNT", "SYSTEM_GPU_QUANTITY"):
        yield Field(f"DCGM_FI_{name}", "gauge", "GPUs that the driver lists.", derived=_gpu_count)
    what = "The newest CUDA that the driver supports; 12080 is 12.8."
    yield Field("DCGM_FI_CUDA_DRIVER_VERSION", "gauge", what, derived=_cuda_version)


def _link_fields(number: int) -> Iterator[Field]:
    def field(name: str, kind: str, what: str, read: Callable[[NvLink], float | None]) -> Field:
        def derived(_: Snapshot, device: Device) -> float | None:
            return next((read(link) for link in device.nvlinks if link.link == number), None)

        return Field(f"DCGM_FI_DEV_NVLINK_{name}", kind, what, derived=derived)

    for prefix, ways in (("", ("tx", "rx")), ("TX_", ("tx",)), ("RX_", ("rx",))):
        what = f"Traffic on NVLink {number}, {' and '.join(ways)} (1000 KiB/s)."
        for word in ("BANDWIDTH", "THROUGHPUT"):
            yield field(f"{prefix}{word}_L{number}", "gauge", what, partial(_link_bandwidth, ways))
    what, read = f"Bytes a second on NVLink {number}.", partial(_link_traffic, ("tx", "rx"))
    yield field(f"THROUGHPUT_L{number}_BYTES_PER_SECOND", "gauge", what, read)
    for kind in ("crc_flit", "crc_data", "replay", "recovery"):
        what = f"Errors of the kind {kind} on NVLink {number}."
        for name in (f"ERROR_COUNT_L{number}", f"ERROR_L{number}_TOTAL"):
            yield field(f"{kind.upper()}_{name}", "counter", what, partial(_link_count, kind))


def _link_traffic(ways: tuple[str, ...], link: NvLink) -> float | None:
    rates = link.bytes_per_second
    return sum(rates[way] for way in ways) if all(way in rates for way in ways) else None


def _link_bandwidth(ways: tuple[str, ...], link: NvLink) -> float | None:
    return None if (rate := _link_traffic(ways, link)) is None else int(rate / 1024 / 1000)


def _link_count(kind: str, link: NvLink) -> float | None:
    return link.errors.get(kind)


FIELDS: Mapping[str, Field] = {
    field.name: field
    for field in (
        *(field for row in _DEFAULT_ROWS + _OPTIONAL_ROWS for field in _both_names(row)),
        *(
            Field(f"DCGM_FI_{name}", "label", "", text=text)
            for names, text in _TEXTS.items()
            for name in names
        ),
        *(Field(name, kind, text, event=event) for name, kind, event, text in _EVENTS),
        *_node_fields(),
        *(field for link in range(_LINKS) for field in _link_fields(link)),
    )
}


def default_fields(dialect: str) -> list[Field]:
    """What that release's own counters file switches on."""
    if dialect == "4.9":
        extra = _LAST_XID[1], "DCGM_FI_DEV_FB_CAPACITY_BYTES", "DCGM_FI_SYSTEM_DRIVER_VERSION"
        return [_both_names(row)[1] for row in _DEFAULT_ROWS] + [FIELDS[name] for name in extra]
    fields = [_both_names(row)[0] for row in _DEFAULT_ROWS]
    fields += FIELDS[_LAST_XID[0]], FIELDS["DCGM_FI_DRIVER_VERSION"]
    mistyped = "DCGM_FI_DEV_NVLINK_BANDWIDTH_TOTAL" if dialect == "classic" else ""
    return [one._replace(kind="counter") if one.name == mistyped else one for one in fields]
