"""A fault that needs a reset holds until there has been one, and no longer."""

import errno
import json
import os
import threading
import time
from contextlib import suppress
from pathlib import Path

import pytest
from hypothesis import given

from gpuvitals.devices.health import fault_file, fault_store, rules
from gpuvitals.devices.health.fault_file import GpuRecord, HeldXid
from tests.support.kernel_log import log_xid
from tests.support.mutations import mutations

ADDRESS = "00000000:53:00.0"
# This is version 1 of the file, which every later release must read.
VERSION_1 = {
    "version": 1,
    "gpus": {
        ADDRESS: {
            "uuid": "GPU-74cf2569-9386-55bc-b75e-bb2f338ae3f1",
            "xids": {"149": {"at": 2.5, "severity": "critical", "stamp": 2.25}},
            "reset_at": 1.0,
            "cleared_stamp": 0.5,
            "reset_asked_at": -1e12,
            "energy_joules": 4000.0,
            "energy_at": 3.0,
            "links_up": [0, 1],
        }
    },
}


class Machine:
    """A host on which each `start` is a new exporter, that begins after the last has ended."""

    def __init__(self, folder, standin, stepped):
        self.folder, self.standin, self._stepped = folder, standin, stepped
        self.file = folder / "state/faults/first.json"
        self.node = None
        self.boot("first")

    def boot(self, name):
        self.write("proc/sys/kernel/random/boot_id", f"{name}\n")

    def write(self, path, text):
        (self.folder / path).parent.mkdir(parents=True, exist_ok=True)
        (self.folder / path).write_text(text)

    def start(self, keeps_state=True):
        self.stop()
        places = {"state_dir": "state", "procfs": "proc", "sysfs": "sys", "pause_file": "pause"}
        paths = {name: str(self.folder / place) for name, place in places.items()}
        self.node = self._stepped(self.standin, keeps_state=keeps_state, **paths)
        return self.node.devices[0].health.state

    def stop(self):
        if self.node:
            self.node.close()

    def state(self, samples=1):
        return self.node.sample(samples).health.state

    def start_gpu(self, seconds_ago, flags=0x00208040):
        """Leaves the interrupt thread that the driver's start of the GPU makes."""
        ticks = (time.clock_gettime(time.CLOCK_BOOTTIME) - seconds_ago) * os.sysconf("SC_CLK_TCK")
        self.write("sys/bus/pci/devices/0000:53:00.0/msi_irqs/412", "msix\n")
        self.write("proc/900/comm", "irq/412-nvidia\n")
        self.write(
            "proc/900/stat", f"900 (irq/412-nvidia) S 2 0 0 0 -1 {flags}{' 0' * 12} {int(ticks)}"
        )


@pytest.fixture
def machine(tmp_path, standin, stepped, monkeypatch):
    monkeypatch.setattr(rules, "XID_COUNTS_FOR", 0)  # As if every XID were over 15 minutes old.
    return Machine(tmp_path, standin, stepped)


def test_a_fault_outlives_restarts_until_the_gpu_is_reset(machine, standin):
    assert machine.start() == "ok"
    standin.emit_xid(0, 95)
    assert [machine.state(), machine.start(), machine.start(keeps_state=False)] == ["failed"] * 3
    device = machine.node.devices[0]
    assert device.health.reasons[0].detail.startswith("XID 95")
    assert [xid.code for xid in device.xids] == [95]
    machine.stop()
    standin.reset(0)
    assert machine.start() == "ok"
    standin.set(0, energy_mj=9_000_000)
    assert machine.start() == "ok"


@pytest.mark.parametrize("drift", [0, 3600])
def test_the_logs_old_line_does_not_bring_a_mended_fault_back(drift, machine, standin, kmsg):
    machine.start()
    log_xid(kmsg, 119, seconds_ago=-drift)
    assert machine.state() == "failed"
    (machine.folder / "pause").touch()
    assert machine.state() == "failed"
    standin.reset(0)
    (machine.folder / "pause").unlink()
    assert [machine.state(), machine.start(), machine.start(keeps_state=False)] == ["ok"] * 3
    log_xid(kmsg, 119, seconds_ago=-drift)
    assert machine.start() == "failed"


def test_an_xid_after_the_reset_is_held_although_both_were_in_one_pause(machine, standin, kmsg):
    machine.start()
    (machine.folder / "pause").touch()
    machine.node.sample()
    standin.set(0, energy_mj=700_000)  # Ten seconds' worth.
    log_xid(kmsg, 120)
    machine.node.sample()
    (machine.folder / "pause").unlink()
    assert machine.state() == "failed"


def test_a_reboot_or_a_new_board_ends_it(machine, standin):
    machine.start()
    standin.emit_xid(0, 79)
    assert machine.state() == "failed"
    machine.boot("second")
    assert machine.start() == "ok"
    standin.emit_xid(0, 48)
    assert machine.state() == "failed"
    standin.set(0, uuid="GPU-new", energy_mj=9_000_000)
    assert machine.start() == "ok"


def test_the_drivers_own_word_ends_it(machine, standin):
    standin.set(0, energy_mj=None)
    machine.start()
    standin.set(0, recovery_action=1)
    standin.emit_xid(0, 95)
    assert machine.state() == "failed"
    standin.set(0, recovery_action=0)
    assert machine.start() == "ok"


def test_a_gpu_that_only_answers_again_has_been_reset_only_if_it_had_fallen_off(
    make_standin, machine
):
    standin = machine.standin = make_standin(gpus=3)
    machine.start()
    for gpu, code, error in ((0, 79, 15), (1, 119, 999)):
        standin.emit_xid(gpu, code)
        standin.fault(gpu=gpu, error=error)
    machine.node.sample()
    standin.clear_faults()
    machine.node.sample()
    assert [device.health.state for device in machine.node.devices] == ["ok", "failed", "ok"]


def test_with_no_memory_the_kernel_tells_whether_a_logged_xid_was_mended(machine, kmsg):
    age = min(time.monotonic() / 2, 16 * 60)
    log_xid(kmsg, 95, seconds_ago=age)
    machine.start_gpu(seconds_ago=age * 1.5)
    assert machine.start(keeps_state=False) == "failed"
    machine.start_gpu(seconds_ago=age / 2, flags=0)  # A user's process has taken the name.
    assert machine.start(keeps_state=False) == "failed"
    machine.start_gpu(seconds_ago=age / 2)
    assert machine.start(keeps_state=False) == "ok"
    machine.stop()
    assert not (machine.folder / "state").exists()


def test_an_applications_xids_leave_nothing_behind(machine, standin):
    machine.start()
    for code in (8, 11, 13, 25, 31, 43, 45, 68, 137):
        standin.emit_xid(0, code)
    assert machine.state() == "ok"
    machine.stop()
    assert not (machine.folder / "state").exists()


def test_a_harmless_line_does_not_end_a_fatal_one(machine, kmsg):
    machine.start()
    for word in ("Fatal", "Nonfatal"):
        log_xid(kmsg, 149, text=f"NETIR_LINK_EVT {word} XC0 i0 Link 03 (0x0)")
        assert machine.state() == "failed"
    assert machine.node.metrics().value("gpuvitals_xid_info", severity="critical") == 1


def test_a_lost_link_is_remembered_until_it_is_up(machine, standin):
    standin.set(0, fabric_state=0)
    machine.start()
    standin.set(0, nvlinks_down_mask=1 << 2)
    assert [machine.state(10), machine.start()] == ["degraded"] * 2
    assert machine.node.devices[0].health.reasons[0].links == (2,)
    standin.set(0, nvlinks_down_mask=0)
    assert machine.state(10) == "ok"


def test_the_first_version_of_the_file_is_read(machine):
    machine.write(machine.file, json.dumps(VERSION_1))
    assert machine.start() == "failed"


@pytest.mark.parametrize(("text", "kept"), [('{"version": 2}', True), ('{"version": 1, "g', False)])
def test_a_damaged_file_is_replaced_and_a_later_releases_is_not(text, kept, machine, caplog):
    machine.write(machine.file, text)
    assert machine.start() == "ok"
    assert f"ignoring the faults in {machine.file}" in caplog.text
    machine.standin.emit_xid(0, 95)
    assert machine.state() == "failed"
    machine.stop()
    assert (machine.file.read_text() == text) == kept


@pytest.mark.parametrize("code", [errno.ENOSPC, errno.EROFS])
def test_a_folder_that_takes_no_write_costs_only_the_memory(code, machine, monkeypatch, caplog):
    def fail(path, data):
        path.write_text("{")
        raise OSError(code, os.strerror(code))

    machine.write(machine.file, json.dumps(VERSION_1))
    monkeypatch.setattr(Path, "write_bytes", fail)
    machine.start()
    machine.standin.emit_xid(0, 95)
    assert machine.node.sample(3).health.reasons[0].detail.startswith("XID 95")
    machine.stop()
    assert caplog.text.count(os.strerror(code)) == 1
    assert [json.loads(path.read_text()) for path in machine.file.parent.iterdir()] == [VERSION_1]


def test_a_hung_folder_holds_up_no_sample_and_is_read_once_it_answers(machine, monkeypatch):
    def hang(path, limit):
        if "faults" in path:
            stuck.append(threading.current_thread())
            answers.wait()
        return read_file(path, limit)

    read_file, answers, stuck = fault_file.read_file, threading.Event(), []
    machine.write(machine.file, json.dumps(VERSION_1))
    monkeypatch.setattr(fault_file, "read_file", hang)
    monkeypatch.setattr(fault_store, "_PATIENCE", 0.05)
    try:
        assert machine.start() == "ok"
        for _ in range(5):
            machine.standin.emit_xid(0, 95)
            assert machine.state() == "failed"
        assert len(stuck) <= 2, "one read and one write"
    finally:
        answers.set()
    stuck[0].join()
    assert [xid.code for xid in machine.node.sample().xids] == [95, 149]


def test_exporters_that_see_different_gpus_keep_each_others_faults(tmp_path):
    file = fault_file.FaultFile(str(tmp_path), "/proc")
    faulty = GpuRecord(xids={95: HeldXid(at=5.0)})
    file.save({"a": faulty, "b": faulty})
    file.save({"a": faulty.after_reset(6.0), "c": faulty})
    file.save({"a": faulty})  # This one has not seen the reset.
    held = {address: list(record.xids) for address, record in file.load().items()}
    assert held == {"a": [], "b": [95], "c": [95]}


@given(mutations(VERSION_1))
def test_a_changed_file_is_refused_or_can_be_used(document):
    valid, records = fault_file.parse(json.dumps(VERSION_1).encode()), {}
    with suppress(ValueError):
        records = fault_file.parse(json.dumps(document).encode())
    assert ADDRESS in fault_file.merge(records, valid)
