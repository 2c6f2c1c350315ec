"""PCIe, NVLink and the NVSwitch fabric."""

from functools import partial

from gpuvitals.devices.readings import field_ids
from gpuvitals.devices.readings.declaration import (
    COUNT,
    FABRIC,
    FLAG,
    GPM,
    NVLINK_COUNTERS,
    NVLINK_RATES,
    NVLINK_STATES,
    PCIE_METER,
    NvmlCall,
    Reading,
    field,
)

_slow = partial(Reading, collector="links", every=10)
_GENERATION = (1, 16)
_LANES = (1, 32)


def _throughput(link: str, direction: str, metric_id: int, fallback: str, text: str) -> Reading:
    return Reading(
        f"{link}_{direction}_bytes_per_second",
        (NvmlCall(GPM, part=metric_id), NvmlCall(fallback, part=direction)),
        (0, 1e14),
        f"gpuvitals_{link}_throughput_bytes_per_second",
        text,
        scale=2**20,
        labels=(("direction", direction),),
        collector="links",
        every=5,
    )


_PCIE_TEXT = "PCIe traffic: a mean over a few samples with GPM, and a 20 ms spot check without."
_NVLINK_TEXT = "Traffic on all NVLinks, as a mean over a few samples."
LARGEST_ERROR_COUNT = 2**62  # A sum over links is above this if any has the mark for no value.
# The fields that take a link as their scope, by kind: first Hopper's, and then Blackwell's.
NVLINK_ERROR_FIELDS: dict[str, tuple[int, ...]] = {
    "crc_flit": (),
    "crc_data": (),
    "crc": (field_ids.NVLINK_ERROR_DL_CRC,),
    "replay": (field_ids.NVLINK_ERROR_DL_REPLAY,),
    "recovery": (field_ids.NVLINK_ERROR_DL_RECOVERY, field_ids.NVLINK_COUNT_LINK_RECOVERY_EVENTS),
    "receive": (field_ids.NVLINK_COUNT_RCV_ERRORS,),
    "symbol": (field_ids.NVLINK_COUNT_SYMBOL_ERRORS,),
}
# Up to Ampere, the driver adds the links up by itself.
_NVLINK_ERROR_TOTALS = {
    "crc_flit": (field(field_ids.NVLINK_CRC_FLIT_ERROR_COUNT_TOTAL),),
    "crc_data": (field(field_ids.NVLINK_CRC_DATA_ERROR_COUNT_TOTAL),),
    "replay": (field(field_ids.NVLINK_REPLAY_ERROR_COUNT_TOTAL),),
    "recovery": (field(field_ids.NVLINK_RECOVERY_ERROR_COUNT_TOTAL),),
}

READINGS = (
    _slow(
        "pcie_link_generation",
        (NvmlCall("nvmlDeviceGetCurrPcieLinkGeneration"),),
        _GENERATION,
        "gpuvitals_pcie_link_generation",
        "The PCIe generation in use. An idle GPU lowers it to save power.",
    ),
    _slow(
        "pcie_link_max_generation",
        (NvmlCall("nvmlDeviceGetMaxPcieLinkGeneration"),),
        _GENERATION,
        "gpuvitals_pcie_link_max_generation",
        "The highest PCIe generation of this GPU in this machine.",
        every=300,
    ),
    _slow(
        "pcie_link_width",
        (NvmlCall("nvmlDeviceGetCurrPcieLinkWidth"),),
        _LANES,
        "gpuvitals_pcie_link_width",
        "PCIe lanes in use.",
    ),
    _slow(
        "pcie_link_max_width",
        (NvmlCall("nvmlDeviceGetMaxPcieLinkWidth"),),
        _LANES,
        "gpuvitals_pcie_link_max_width",
        "The most PCIe lanes that the GPU can use. A healthy slot may offer fewer.",
        every=300,
    ),
    _slow(
        "pcie_replays",
        (NvmlCall("nvmlDeviceGetPcieReplayCounter"),),
        COUNT,
        "gpuvitals_pcie_replays_total",
        "PCIe packets that had to be sent again.",
        kind="counter",
    ),
    _throughput("pcie", "tx", 20, PCIE_METER, _PCIE_TEXT),
    _throughput("pcie", "rx", 21, PCIE_METER, _PCIE_TEXT),
    *(
        _slow(
            f"nvlink_links_{state}",
            (NvmlCall(NVLINK_STATES, part=state),),
            (0, 64),
            "gpuvitals_nvlink_links",
            "NVLinks by state. A link that has no cable or bridge is down.",
            labels=(("state", state),),
        )
        for state in ("up", "down")
    ),
    *(
        _slow(
            f"nvlink_{direction}_bytes",
            (field(field_id),),
            (0, 2**73),  # The counter is in KiB, and busy links carry 2**63 bytes within months.
            "gpuvitals_nvlink_bytes_total",
            "Payload carried by all NVLinks.",
            scale=1024,
            labels=(("direction", direction),),
            kind="counter",
        )
        for direction, field_id in (
            ("tx", field_ids.NVLINK_THROUGHPUT_DATA_TX),
            ("rx", field_ids.NVLINK_THROUGHPUT_DATA_RX),
        )
    ),
    _throughput("nvlink", "tx", 61, NVLINK_RATES, _NVLINK_TEXT),
    _throughput("nvlink", "rx", 60, NVLINK_RATES, _NVLINK_TEXT),
    *(
        _slow(
            f"nvlink_{kind}_errors",
            (
                *(NvmlCall(NVLINK_COUNTERS, part=field_id) for field_id in ids),
                *_NVLINK_ERROR_TOTALS.get(kind, ()),
            ),
            (0, LARGEST_ERROR_COUNT),
            "gpuvitals_nvlink_errors_total",
            "Errors on all NVLinks. The kinds depend on the generation.",
            every=30,
            labels=(("kind", kind),),
            kind="counter",
        )
        for kind, ids in NVLINK_ERROR_FIELDS.items()
    ),
    _slow(
        "fabric_state",
        (NvmlCall(FABRIC, part="state"),),
        (1, 3),
        "gpuvitals_fabric_state",
        "Registration with the NVSwitch fabric: 1 not started, 2 under way, 3 ended.",
    ),
    _slow(
        "fabric_healthy",
        (NvmlCall(FABRIC, part="healthy"),),
        FLAG,
        "gpuvitals_fabric_healthy",
        "Whether the GPU has joined the NVSwitch fabric, with full bandwidth, sound routes "
        "and a correct configuration, and is not recovering.",
    ),
    _slow(
        "fabric_health_mask",
        (NvmlCall(FABRIC, part="mask"),),
        COUNT,
        "gpuvitals_fabric_health_mask",
        "NVML's bit fields about the fabric's bandwidth, routes and configuration.",
    ),
    _slow(
        "fabric_health_summary",
        (NvmlCall(FABRIC, part="summary"),),
        (1, 255),
        "gpuvitals_fabric_health_status",
        "The driver's own view of the fabric: 1 healthy, 2 unhealthy, 3 limited capacity.",
    ),
)
