"""No text from the kernel, a device or the state folder raises, or gives an impossible value."""

import json

from hypothesis import given, settings
from hypothesis import strategies as st

from gpuvitals.host import pci, rdma
from gpuvitals.host.hardware_log import HardwareLog
from gpuvitals.host.sysfs import parse_count
from gpuvitals.jobs.peers.links import parse_cpus
from gpuvitals.json_api.node import node_record
from gpuvitals.json_api.records import encode
from tests.support.mutations import mutations

ATTRIBUTES = [
    "16.0 GT/s PCIe",
    "400 Gb/sec (4X NDR)",
    "4: ACTIVE",
    "16",
    "18446744073709551615",
    "BadTLP 1\nTOTAL_ERR_COR 3",
    "0-31,64-95",
]
LINES = [
    "4,1,22,-;NVRM: GPU 0000:db:00.0: GPU has fallen off the bus.",
    "[  1.5] NVRM: GPU 0000:db:00.0: RmInitAdapter failed! (0x26:0x65:1227)",
    "NVRM: The NVIDIA GPU 0000:db:00.0\\x0aNVRM: fallen off the bus and is not responding",
    "3,2,99,-;nvidia-nvswitch0: SXid (PCI:0000:c3:00.0): 20034, Fatal, Link 30",
    "nvidia-nvswitch: Probing device 0000:c3:00.0",
]


@st.composite
def spliced(draw, samples):
    text = draw(st.sampled_from(samples))
    start = draw(st.integers(0, len(text)))
    odd = draw(st.sampled_from(["", "9" * 5000, "-", "٣", "²", "\0", "\n"]) | st.text(max_size=4))
    return text[:start] + odd + text[start + draw(st.integers(0, 3)) :]


@settings(max_examples=300)
@given(spliced(ATTRIBUTES))
def test_an_attribute_gives_a_possible_value_or_none(text):
    assert pci.parse_generation(text) in (None, *range(1, 8))
    assert pci.parse_width(text) in (None, 1, 2, 4, 8, 12, 16, 32)
    for count in (parse_count(text), pci.parse_error_total(text)):
        assert count is None or 0 <= count < 2**64
    assert rdma.parse_rate(text) is None or 0 < rdma.parse_rate(text) < 1e14
    assert rdma.parse_state(text).isprintable()
    assert all(cpus.start >= 0 for cpus in parse_cpus(text))


@given(st.lists(spliced(LINES), max_size=6), st.booleans())
def test_a_kernel_log_names_only_pci_addresses(lines, backlog):
    log = HardwareLog()
    log.take([line.encode() for line in lines], backlog)
    for found in (*log.dead_gpus.values(), *log.switch_errors.values()):
        assert len(found.pci_bus_id) == 16
        assert int(found.pci_bus_id.translate(str.maketrans("", "", ":.")), 16) >= 0


def test_any_file_in_sysfs_may_hold_anything(rig):
    rig.restart(rdma_exclude=("mlx5_[123]",))
    switch = rig.gpus[0].slot.folder.parent
    files = sorted(path for path in switch.rglob("*") if path.is_file())

    @settings(max_examples=40)
    @given(
        st.lists(st.sampled_from(files), max_size=20),
        st.binary(max_size=8) | spliced(ATTRIBUTES).map(str.encode),
    )
    def check(chosen, content):
        before = {file: file.read_bytes() for file in chosen}
        for file in chosen:
            file.write_bytes(content)
        assert rig.metrics().value("gpuvitals_collector_success", collector="rdma") == 1
        assert b"\\u00" not in encode(node_record(rig.node))
        for file, text in before.items():
            file.write_bytes(text)

    check()


def test_any_value_in_the_stored_file_may_be_wrong(rig):
    rig.machine.log("nvidia-nvswitch0: SXid (PCI:0000:c3:00.0): 20034, Fatal, Link 30")
    rig.sample()
    rig.close()
    rig.machine.kmsg.write_text("")
    (file,) = rig.machine.state_dir.glob("nodes/*")

    @settings(max_examples=40)
    @given(mutations(json.loads(file.read_text())))
    def check(document):
        file.write_text(json.dumps(document))
        rig.restart(keeps_state=False)
        assert all(fault.detail.isprintable() for fault in rig.sample().faults)

    check()
