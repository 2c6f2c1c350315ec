"""Fields that are no plain reading, and those that a board cannot give."""

import pytest
from msgspec.structs import replace

from gpuvitals.collectors.dcgm.families import Families
from gpuvitals.devices.model import AVAILABLE, Device, Driver, MigInstance, NvLink
from gpuvitals.sampling.snapshot import Snapshot

MIB = 2**20
DRIVER = Driver(AVAILABLE, cuda_version="12.8", gpu_count=8)
A100 = Device(
    0,
    "GPU-a",
    "NVIDIA A100",
    readings={
        "bar1_total_bytes": 65536 * MIB,
        "bar1_used_bytes": 3 * MIB,
        "max_operating_temperature_celsius": 85,
        "memory_max_operating_temperature_celsius": 95,
        "pcie_tx_bytes_per_second": 502 * 1024,
        "pcie_rx_bytes_per_second": 578 * 1024,
    },
    absent={"sm_active_pct": "not_supported"},
    nvlinks=(NvLink(0, False), NvLink(11, True, {"replay": 4}, {"tx": 2_048_000, "rx": 1_024_000})),
)
EXPECTED = {
    "DCGM_FI_DEV_COUNT": [8],
    "DCGM_FI_CUDA_DRIVER_VERSION": [12080],
    "DCGM_FI_DEV_GPU_MAX_OP_TEMP": [85],
    "DCGM_FI_DEV_MEM_MAX_OP_TEMP": [95],
    "DCGM_FI_DEV_BAR1_TOTAL": [65536],
    "DCGM_FI_DEV_BAR1_FREE": [65533],
    "DCGM_FI_DEV_BAR1_USED_BYTES": [3 * MIB],
    "DCGM_FI_DEV_PCIE_TX_THROUGHPUT": [502],
    "dcgm_pcie_rx_throughput": [578],
    "DCGM_FI_DEV_NVLINK_BANDWIDTH_L11": [3],
    "DCGM_FI_DEV_NVLINK_TX_THROUGHPUT_L11": [2],
    "DCGM_FI_DEV_NVLINK_REPLAY_ERROR_COUNT_L11": [4],
    "DCGM_FI_DEV_NVLINK_BANDWIDTH_L0": [],
    "DCGM_FI_DEV_NVLINK_BANDWIDTH_L17": [],
}


def scraped(families, device, at=0):
    return {each.name: each.samples for each in families.of(Snapshot(at, False, DRIVER, (device,)))}


def test_each_has_dcgms_unit_and_can_be_a_label(tmp_path):
    path = tmp_path / "counters.csv"
    rows = [f"{name}, gauge" for name in EXPECTED] + ["DCGM_FI_SYSTEM_GPU_QUANTITY, label"]
    path.write_text("\n".join(rows))
    found = scraped(Families("classic", str(path), {}), A100)
    assert {name: [one.value for one in samples] for name, samples in found.items()} == EXPECTED
    assert found["DCGM_FI_DEV_COUNT"][0].labels["DCGM_FI_SYSTEM_GPU_QUANTITY"] == "8"


@pytest.mark.parametrize(
    ("device", "warns"),
    [
        (A100, True),
        (replace(A100, instances=(MigInstance(1, "1g.5gb", ("MIG-a",)),)), True),
        (replace(A100, instances=(MigInstance(1, "", ("MIG-a",), {"sm_active_pct": 1}),)), False),
        (replace(A100, absent={"sm_active_pct": "pending"}), False),
    ],
)
def test_profiling_fields_that_a_board_lacks_are_named_once(device, warns, caplog):
    families = Families("classic", None, {})
    for at in (0, 100, 200):
        scraped(families, device, at)
    names = (
        "DCGM_FI_PROF_DRAM_ACTIVE, DCGM_FI_PROF_GR_ENGINE_ACTIVE, DCGM_FI_PROF_PIPE_TENSOR_ACTIVE"
    )
    assert caplog.text.count(f"no {names} on the NVIDIA A100") == len(caplog.records) == warns
