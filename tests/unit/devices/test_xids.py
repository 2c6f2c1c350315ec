import re
import time

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpuvitals.devices.health.xid_catalogue import SEVERITIES, describe, severity_in
from tests.support.kernel_log import log_xid
from tests.support.prometheus import Prometheus
from tests.support.tools import ROOT
from tests.support.waiting import eventually

FLAGS = "XC0 i0 Link 03 (0x021425c6 0x00000000 0x00000000 0x00000000)"
CHANGED = "GPU recovery action changed from 0x{} to 0x{}"
LINES = [
    (149, f"NETIR_LINK_EVT  Fatal   {FLAGS}", "critical", "failed"),
    (145, f"pid=9, name=python, RLW_RXPIPE Nonfatal {FLAGS}", "application", "ok"),
    (145, f"pid=9, name=a Fatal XC0 i0, RLW_RXPIPE Nonfatal {FLAGS}", "application", "ok"),
    (149, "in a form that is new", "warning", "degraded"),
    (109, "pid=9, name=python, Ch 00000008, errorString CTX SWITCH TIMEOUT", "critical", "failed"),
    (173, "", "critical", "failed"),
    (154, CHANGED.format("0 (None)", "1 (GPU Reset Required)"), "critical", "failed"),
    (154, CHANGED.format("0 (None)", "3 (Drain P2P)"), "warning", "degraded"),
    (154, CHANGED.format("3 (Drain P2P)", "0 (None)"), "application", "ok"),
]


def counts(scrape, name="gpuvitals_xid_errors_total", **labels):
    return {int(sample.labels["xid"]): sample.value for sample in scrape.select(name, **labels)}


def test_a_repeated_xid_raises_its_count_and_its_time(standin, stepped):
    node = stepped(standin)
    assert counts(node.scrape()) == {}
    standin.emit_xid(0, 31)
    (first,) = node.sample().xids
    assert node.sample(3).xids == (first,)
    standin.emit_xid(0, 31)
    (second,) = node.sample().xids
    assert (first.count, second.count) == (1, 2)
    assert second.last_seen_at > first.last_seen_at
    assert node.metrics().value("gpuvitals_xid_info", xid=31, severity="application") == 1
    assert node.devices[0].health.state == "ok"


def test_an_xids_line_can_decide_its_severity(make_standin, stepped, kmsg):
    standin = make_standin(gpus=len(LINES))
    node = stepped(standin)
    for index, (code, _, _, _) in enumerate(LINES):
        standin.emit_xid(index, code)
    node.sample()  # The lines come a sample after NVML's events.
    for gpu, (code, text, _, _) in zip(standin.gpus, LINES, strict=True):
        log_xid(kmsg, code, gpu.pci_bus_id[4:-2], text=text)
    infos = node.scrape().select("gpuvitals_xid_info")
    assert [info.labels["severity"] for info in infos] == [line[2] for line in LINES]
    assert [device.health.state for device in node.devices] == [line[3] for line in LINES]
    assert {xid.count for device in node.devices for xid in device.xids} == {1}


def test_the_recovery_action_is_believed_over_its_xid(standin, stepped):
    node = stepped(standin)
    for action, reasons in ((3, ["reset_required"]), (0, [])):
        standin.set(0, recovery_action=action)
        standin.emit_xid(0, 154)
        assert [reason.code for reason in node.sample().health.reasons] == reasons


@given(st.sampled_from(LINES), st.integers(0, 80), st.integers(0, 9), st.binary())
def test_a_damaged_line_gives_a_known_severity_or_none(line, at, removed, inserted):
    code, text = line[0], line[1].encode()
    severity = severity_in(text[:at] + inserted + text[at + removed :], code)
    assert severity in ("", *SEVERITIES)
    assert describe(code, severity).severity == (severity or describe(code).severity)


def test_every_xid_between_two_samples_is_counted_on_its_own_gpu(make_standin, stepped):
    standin = make_standin(gpus=2)
    node = stepped(standin)
    for gpu, code in [(1, 62), (1, 45), (1, 45), (0, 13)]:
        standin.emit_xid(gpu, code)
    scrape = node.scrape()
    assert [counts(scrape, gpu=0), counts(scrape, gpu=1)] == [{13: 1}, {62: 1, 45: 2}]
    assert [device.health.state for device in node.devices] == ["ok", "failed"]


@pytest.mark.parametrize("receivers", [[0], [0, 1, 2]])
def test_an_event_counts_once_for_the_gpu_that_it_names(receivers, make_standin, stepped):
    standin = make_standin(gpus=3)
    node = stepped(standin)
    standin.emit_xid(1, 79, to=receivers)
    standin.fault(gpu=1, error=15)
    scrape = node.scrape()
    assert [counts(scrape, gpu=gpu) for gpu in range(3)] == [{}, {79: 1}, {}]


def test_an_xid_from_both_sources_counts_once_and_one_from_the_log_alone_too(
    standin, stepped, kmsg
):
    node = stepped(standin)
    for _ in range(2):
        standin.emit_xid(0, 48)
        log_xid(kmsg, 48)
    log_xid(kmsg, 79)
    assert counts(node.scrape()) == {48: 2, 79: 1}
    assert counts(node.scrape()) == {48: 2, 79: 1}


def test_xids_from_before_the_start_keep_their_own_time(standin, stepped, kmsg):
    age = min(time.monotonic() / 2, 7200)
    expected = time.time() - age
    log_xid(kmsg, 119, seconds_ago=age)
    (xid,) = stepped(standin).devices[0].xids
    assert (xid.code, xid.last_seen_at) == (119, pytest.approx(expected, abs=age / 2))


def test_the_xid_with_which_a_gpu_goes_down_is_kept(make_standin, stepped):
    standin = make_standin(gpus=2)
    node = stepped(standin)
    standin.emit_xid(0, 79)
    standin.fault(gpu=0, error=15)
    health = node.sample().health
    assert counts(node.metrics(), gpu=0) == {79: 1}
    assert [reason.code for reason in health.reasons] == ["gpu_lost", "critical_xid"]


def test_an_xid_of_a_gpu_that_nvml_does_not_list_is_shown_by_address(standin, stepped, kmsg):
    log_xid(kmsg, 79, address="000f:ab:00")
    scrape = stepped(standin).metrics()
    strays = counts(scrape, "gpuvitals_xid_stray_errors_total", pci_bus_id="0000000F:AB:00.0")
    assert (strays, counts(scrape)) == ({79: 1}, {})


def test_a_blind_spot_is_declared(standin, stepped, kmsg):
    standin.set(0, events_supported=0)
    kmsg.unlink()
    node = stepped(standin)
    assert [sample.value for sample in node.metrics().select("gpuvitals_xid_source_up")] == [0, 0]
    assert standin.call_count("nvmlEventSetCreate") == standin.call_count("nvmlEventSetFree")


def test_a_broken_event_set_is_replaced(standin, stepped):
    node = stepped(standin)
    standin.fault("nvmlEventSetWait", error=999)
    node.sample()
    standin.clear_faults()
    standin.emit_xid(0, 43)
    assert counts(node.scrape()) == {43: 1}
    assert standin.call_count("nvmlEventSetFree") == 1


@pytest.mark.slow
def test_counts_go_on_through_a_fault_and_outlive_the_worker(make_standin, serve):
    standin = make_standin(gpus=2)
    exporter = serve(standin)
    standin.emit_xid(1, 94)
    eventually(lambda: counts(exporter.metrics(), gpu=1) == {94: 1})

    standin.fault("nvmlDeviceGetTemperature", gpu=1, error=15)
    eventually(lambda: len(standin.events("init")) > 1)
    standin.emit_xid(1, 94)
    standin.emit_xid(1, 45)
    eventually(lambda: 45 in counts(exporter.metrics(), gpu=1))
    standin.clear_faults()
    standin.fault("nvmlDeviceGetPowerUsage", gpu=0, crash=True)
    eventually(lambda: standin.events("crash"))
    standin.clear_faults()
    eventually(lambda: len(exporter.metrics().select("gpuvitals_power_watts")) == 2)
    assert counts(exporter.metrics(), gpu=1) == {94: 2, 45: 1}
    assert "XID 94" in exporter.log()


@pytest.mark.slow
def test_the_manuals_query_finds_a_first_critical_xid(standin, serve, tmp_path):
    (query,) = re.findall(r"```promql\n(.*?)```", (ROOT / "docs/health.md").read_text(), re.S)
    exporter = serve(standin)
    standin.emit_xid(0, 13)
    standin.emit_xid(0, 48)
    with Prometheus(tmp_path / "prometheus", [exporter.address]) as prometheus:
        ((labels, _),) = eventually(lambda: prometheus.query(query))
    assert (labels["xid"], labels["uuid"]) == ("48", standin.gpus[0].uuid)
    assert "reset" in labels["action"]
