"""Boards for the stand-in, with the figures that `nvidia-smi` printed on real ones.

The recordings are those of utkuozdemir/nvidia_gpu_exporter (MIT) and NVIDIA/k8s-test-infra
(Apache-2.0). A value that a board leaves out is one that it does not support. Values that
`nvidia-smi` does not print (energy, traffic counters, GPM, NVLinks of the A100 and GB200) and all
of the GB10 and the two PCIe boards are assumed.
"""

from dataclasses import dataclass, field, replace

MIB = 2**20


@dataclass(frozen=True)
class Mig:
    """One MIG device. Several with one `gpu_instance` are compute instances of it."""

    gpu_instance: int
    profile: str = "1g.10gb"
    memory_total: int = 9984 * MIB
    memory_used: int = 9 * MIB
    compute_instance: int = 0
    gpm: dict = field(default_factory=dict)


@dataclass(frozen=True)
class Process:
    """`memory` is None where the driver cannot tell; `kind` is compute, graphics or mps."""

    memory: int | None
    sm: int = 0
    kind: str = "compute"
    gpu_instance: int = -1
    compute_instance: int = 0


@dataclass(frozen=True)
class Board:
    driver: str
    cuda: int
    values: dict
    buses: tuple = (0x53, 0x64, 0x75, 0x86, 0x97, 0xA8, 0xB9, 0xCA)
    mig: tuple = ()
    processes: dict = field(default_factory=dict)

    def changed(self, values, **others):
        return replace(self, values=self.values | values, **others)


def _memory(total, reserved, used, free):
    sizes = {"total": total, "reserved": reserved, "used": used, "free": free}
    return {f"memory_{name}": size * MIB for name, size in sizes.items()}


def _clocks(sm, memory, video, prefix=""):
    speeds = {"graphics": sm, "sm": sm, "memory": memory, "video": video}
    return {f"{prefix}{name}_clock_mhz": speed for name, speed in speeds.items()}


def _power(draw_mw, limit_w):
    limit = limit_w * 1000
    return {"power_mw": draw_mw, "power_limit_mw": limit, "enforced_power_limit_mw": limit}


def _pcie(generation, width=16):
    link = {"pcie_generation": generation, "pcie_max_generation": generation}
    return link | {"pcie_width": width, "pcie_max_width": 16}


def _zeros(names):
    return dict.fromkeys(names.split(), 0)


def _heat(core, memory, margin):
    return {"temperature": core, "memory_temperature": memory, "temperature_margin": margin}


_ANY = _zeros(
    """utilization memory_utilization encoder_utilization decoder_utilization performance_state
    compute_mode pcie_replays recovery_action
    nvlinks_down_mask nvlinks_asleep_mask nvlinks_unwired_mask
    power_violation_ns thermal_violation_ns sync_boost_violation_ns board_limit_violation_ns
    low_utilization_violation_ns reliability_violation_ns bar1_used"""
) | {
    "clock_events": 1,
    "persistence_mode": 1,
    "events_supported": 1,
    "memory_temperature_type": 1,
    "energy_mj": 5_000_000,
    "pcie_tx_kbps": 502,
    "pcie_rx_kbps": 578,
    "brand": 14,
}
_EVENT_TIMES = _zeros("sw_thermal_ns hw_thermal_ns hw_power_brake_ns")
_ECC = {"ecc_mode": 1} | _zeros(
    """ecc_corrected ecc_uncorrected ecc_corrected_lifetime ecc_uncorrected_lifetime
    remapped_rows_corrected remapped_rows_uncorrected row_remap_pending row_remap_failed
    sram_threshold_exceeded"""
)
_REPAIRS = _zeros("channel_repair_pending tpc_repair_pending")
_NVLINK_TRAFFIC = _zeros("nvlink_tx_kib nvlink_rx_kib nvlink_raw_tx_kib nvlink_raw_rx_kib")
_NVLINK_ERRORS = _zeros(
    "nvlink_crc_flit_errors nvlink_crc_data_errors nvlink_replay_errors nvlink_recovery_errors"
)
_HOPPER_ERRORS = _zeros("nvlink_link_replays nvlink_link_recoveries nvlink_link_crc_errors")
_SXM = _ANY | _ECC | _NVLINK_TRAFFIC | {"mig_mode": 0, "compute_minor": 0}
_FABRIC = {"fabric_state": 3} | _zeros("fabric_status fabric_health_mask fabric_health_summary")

_H100 = Board(
    "580.105.08",
    13000,
    {"name": "NVIDIA H100 80GB HBM3", "vbios": "96.00.99.00.01", "compute_major": 9}
    | (_SXM | _REPAIRS | _FABRIC | _HOPPER_ERRORS | _EVENT_TIMES | _pcie(5) | _heat(29, 37, 58))
    | (_memory(81559, 480, 0, 81080) | _power(68570, 700))
    | (_clocks(345, 2619, 765) | _clocks(1980, 2619, 1545, "max_"))
    | {"nvlinks": 18, "gpm_supported": 1, "bar1_total": 131072 * MIB}
    | {"pcie_replays": 150, "power_violation_ns": 7_015_662_857_000},
)
_H100_LOADED = _H100.changed(
    {"vbios": "96.00.A5.00.01", "utilization": 100, "memory_utilization": 11, "clock_events": 0}
    | {"pcie_replays": 9, "power_violation_ns": 0, "memory_unrepairable": 0}
    | (_memory(81559, 479, 19818, 61263) | _heat(59, 54, 26))
    | (_power(631950, 700) | _clocks(1980, 2619, 1545)),
    driver="590.48.01",
    cuda=13010,
    processes={11327: 2566 * MIB, 11328: 1542 * MIB, 11345: Process(15690 * MIB, sm=99)},
)
_H100_MIG = _H100_LOADED.changed(
    _memory(81559, 479, 11125, 69956) | _heat(53, 59, 24) | _power(433780, 700),
    mig=(
        Mig(2, "3g.40gb", 40448 * MIB, 11091 * MIB),
        Mig(3, "2g.20gb", 20096 * MIB, 17 * MIB),
        Mig(9),
        Mig(10),
    ),
    processes={
        pid: Process(size * MIB, gpu_instance=2)
        for pid, size in {21180: 2296, 21181: 1272, 21198: 7484}.items()
    },
)
_H200_MIG = _H100_LOADED.changed(
    {"name": "NVIDIA H200", "vbios": "96.00.A5.00.03", "pcie_replays": 0}
    | (_memory(143771, 614, 16959, 126199) | _heat(36, 39, 46) | _power(295010, 700))
    | (_clocks(1980, 3201, 1545) | _clocks(1980, 3201, 1545, "max_")),
    buses=(0x83,),
    mig=(
        Mig(2, "1c.3g.71gb", 71424 * MIB, 16925 * MIB),
        Mig(2, "2c.3g.71gb", 71424 * MIB, 16925 * MIB, compute_instance=1),
        Mig(3, "2g.35gb", 33280 * MIB, 17 * MIB),
        Mig(9, "1g.18gb", 16384 * MIB),
        Mig(10, "1g.18gb", 16384 * MIB),
    ),
    processes={
        pid: Process(size * MIB, gpu_instance=2, compute_instance=1)
        for pid, size in {12249: 2194, 12250: 1170, 12267: 13526}.items()
    },
)
_A100 = Board(
    "570.148.08",
    12080,
    {"name": "NVIDIA A100-SXM4-40GB", "vbios": "92.00.45.00.03", "compute_major": 8}
    | (_SXM | _NVLINK_ERRORS | _pcie(4) | _heat(33, 34, None))
    | (_memory(40960, 518, 0, 40443) | _power(49680, 400))
    | (_clocks(210, 1215, 585) | _clocks(1410, 1215, 1290, "max_"))
    | {"nvlinks": 12, "slowdown_temperature": 89, "shutdown_temperature": 92}
    | {"max_temperature": 85, "memory_max_temperature": 95, "bar1_total": 65536 * MIB},
    buses=(0x06,),
)
_GB200 = Board(
    "580.173.02",
    13000,
    {"name": "NVIDIA GB200", "vbios": "97.00.B9.00.69", "compute_major": 10}
    | (_SXM | _REPAIRS | _FABRIC | _EVENT_TIMES | _pcie(5) | _heat(27, 27, 60))
    | _zeros("nvlink_receive_errors nvlink_recovery_events nvlink_symbol_errors")
    | (_memory(189471, 742, 0, 188730) | _power(165930, 1200))
    | (_clocks(120, 3996, 600) | _clocks(2062, 3996, 1890, "max_"))
    | {"nvlinks": 18, "gpm_supported": 1, "fabric_health_mask": 0b10101010}
    | {"power_violation_ns": 2_354_613_000, "fabric_health_summary": 1, "memory_unrepairable": 0},
    buses=(0x29, 0x3F, 0x9C, 0xB2),
)
_ADA = _ANY | _EVENT_TIMES | {"compute_major": 8, "compute_minor": 9}
_L40S = Board(
    "595.91.07",
    13020,
    {"name": "NVIDIA L40S", "vbios": "95.02.66.00.15"}
    | (_ADA | _ECC | _REPAIRS | _pcie(4, width=8) | _heat(29, None, 59))
    | (_memory(46068, 609, 0, 45460) | _power(65640, 350))
    | (_clocks(2040, 9001, 1725) | _clocks(2520, 9001, 1965, "max_")),
    buses=(0x30,),
)
_RTX4080 = Board(
    "595.71.05",
    13020,
    {"name": "NVIDIA GeForce RTX 4080 SUPER", "vbios": "95.03.44.00.B2", "serial": ""}
    | (_ADA | _pcie(4) | _heat(43, None, None))
    | (_memory(16376, 434, 596, 15348) | _power(26200, 320))
    | (_clocks(210, 405, 1185) | _clocks(3165, 11501, None, "max_"))
    | {"brand": 5, "pcie_generation": 1, "fan_speed": 0, "performance_state": 8}
    | {"memory_utilization": 23, "slowdown_temperature": 96, "shutdown_temperature": 101}
    | {"max_temperature": 90},
    buses=(0x01,),
)
_RTX4080_LOADED = _RTX4080.changed(
    {"utilization": 7, "memory_utilization": 2, "encoder_utilization": 72, "temperature": 46}
    | {"pcie_generation": 4, "performance_state": 2, "clock_events": 0}
    | (_memory(16376, 434, 1474, 14470) | _power(84240, 320) | _clocks(2805, 11251, 2145)),
    processes={2165: 25 * MIB, 5021: 360 * MIB, 5022: 503 * MIB},
)
_A100_PCIE = _A100.changed(  # It has no bridge, so every link is down.
    {"name": "NVIDIA A100-PCIE-40GB", "nvlinks_down_mask": 2**12 - 1} | _power(33000, 250)
)
_H100_PCIE = _H100.changed(  # Its three bridges take 12 of the chip's 18 links.
    {"name": "NVIDIA H100 PCIe", "nvlinks_down_mask": 0b111111 << 12, "fabric_state": 0}
    | _power(48000, 350)
)
_GB10 = Board(
    "580.173.02",
    13000,
    {"name": "NVIDIA GB10", "compute_major": 12, "compute_minor": 1, "compute_mode": 0}
    | {"utilization": 0, "memory_utilization": 0, "temperature": 40, "power_mw": 11000},
    buses=(0x01,),
)

BOARDS = {
    "h100": _H100,
    "h100-loaded": _H100_LOADED,
    "h100-mig": _H100_MIG,
    "h200-mig": _H200_MIG,
    "a100": _A100,
    "gb200": _GB200,
    "l40s": _L40S,
    "rtx4080": _RTX4080,
    "rtx4080-loaded": _RTX4080_LOADED,
    "gb10": _GB10,
    "a100-pcie": _A100_PCIE,
    "h100-pcie": _H100_PCIE,
}
