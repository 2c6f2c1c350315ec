"""NVSwitch errors are counted, and a fatal one fails the node until the switch starts afresh."""

import json

import pytest

SWITCH = "00000000:C3:00.0"
SXID = "nvidia-nvswitch0: SXid (PCI:0000:c3:00.0): "
FATAL = SXID + "20034, Fatal, Link 30 LTSSM Fault Up"
FAILED = ("failed", ("nvswitch_fatal", SWITCH))


def test_each_error_counts_once_and_only_a_fatal_one_fails_the_node(rig):
    rig.machine.log(*[SXID + "12028, Non-fatal, Link 32 egress non-posted PRIV error (First)"] * 2)
    assert rig.says() == ("ok",)

    rig.machine.log(FATAL, SXID + "20034, Severity 1 Engine instance 30", SXID + "20034, Data {0}")
    counts = rig.metrics().select("gpuvitals_nvswitch_errors_total", pci_bus_id=SWITCH)

    assert {(s.labels["sxid"], s.labels["severity"], s.value) for s in counts} == {
        ("12028", "nonfatal", 2),
        ("20034", "fatal", 1),
    }
    assert rig.says(after=86400) == FAILED


def test_a_flood_of_codes_is_bounded_and_hides_no_fatal_one(rig):
    rig.machine.log(*(f"{SXID}{code}, Non-fatal, x" for code in range(1000)), FATAL)
    assert rig.says() == FAILED
    assert len(rig.node.switch_errors) <= 256


@pytest.mark.parametrize("repair", ["reboot", "reload"])
def test_a_fatal_error_outlasts_the_exporter_and_the_log(rig, repair):
    rig.machine.log(FATAL)
    rig.sample()
    rig.machine.kmsg.write_text("")
    rig.restart(keeps_state=False)
    assert rig.says() == FAILED

    if repair == "reboot":
        rig.machine.boot()
        rig.restart()
    else:
        rig.machine.log("nvidia-nvswitch: Probing device 0000:c3:00.0, Vendor Id = 0x10de")
    assert rig.says() == ("ok",)


@pytest.mark.parametrize(
    ("text", "kept"),
    [("{", False), ('{"version": 1, "ports": 7}', False), ('{"version": 2}', True)],
)
def test_a_broken_file_is_replaced_and_a_later_releases_is_kept(rig, caplog, text, kept):
    rig.sample()
    rig.close()
    (file,) = rig.machine.state_dir.glob("nodes/*")
    file.write_text(text)
    rig.restart()
    assert rig.says() == ("ok",)
    rig.close()
    assert f"ignoring {file}" in caplog.text
    assert json.loads(file.read_text())["version"] == (2 if kept else 1)


def test_only_an_exporter_writes_and_a_folder_that_it_cannot_write_costs_nothing(rig, caplog):
    rig.restart(keeps_state=False)
    rig.sample()
    rig.close()
    assert not rig.machine.state_dir.exists()
    rig.machine.state_dir.touch()
    rig.restart()
    assert rig.says() == ("ok",)
    rig.close()
    assert "a restart will forget" in caplog.text
