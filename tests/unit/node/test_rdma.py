"""InfiniBand, RoCE and EFA ports: what is exported, and when a port counts against the node."""

import os
import threading

import pytest

from tests.support.prometheus import promtool_complaints
from tests.support.sysfs import write
from tests.support.waiting import eventually

PORT = "mlx5_1 port 1"


def by_label(metrics, name, label, **labels):
    return {sample.labels[label]: sample.value for sample in metrics.select(name, **labels)}


def test_each_fabric_gives_its_traffic_in_bytes_and_its_own_errors(rig):
    rig.ports[0].count(port_xmit_data=1000, port_rcv_data=250, symbol_error=3, port_xmit_wait=9)
    rig.machine.port("mlx5_bond_0", "roce").count(np_cnp_sent=7, packet_seq_err=2)
    rig.machine.port("rdmap16s27", "efa").count(tx_bytes=1000, retrans_timeout_events=4)

    metrics = rig.metrics()

    sent = by_label(metrics, "gpuvitals_rdma_transmit_bytes_total", "device", port=1)
    assert (sent["mlx5_0"], sent["rdmap16s27"]) == (4000, 1000)
    assert metrics.value("gpuvitals_rdma_receive_bytes_total", device="mlx5_0") == 1000
    assert metrics.value("gpuvitals_rdma_port_rate_bytes_per_second", device="mlx5_0") == 50e9
    for family, expected in (
        ("errors", {"symbol_error": 3, "packet_seq_err": 2, "retrans_timeout_events": 4}),
        ("congestion", {"port_xmit_wait": 9, "np_cnp_sent": 7}),
    ):
        samples = metrics.select(f"gpuvitals_rdma_{family}_total")
        assert {s.labels["kind"]: s.value for s in samples if s.value} == expected
    assert by_label(metrics, "gpuvitals_rdma_port_info", "fabric").keys() == {
        "infiniband",
        "roce",
        "efa",
    }
    assert rig.node.state == "ok"  # Old errors have no date.
    assert promtool_complaints(metrics.text) == ""


def test_a_gpu_is_served_by_the_closest_ports(rig):
    def pairs():
        samples = rig.metrics().select("gpuvitals_rdma_gpu_info")
        return {(s.labels["gpu"], s.labels["device"], s.labels["path"]) for s in samples}

    assert pairs() == {(str(n), f"mlx5_{n}", "switch") for n in range(4)}
    rig.restart(rdma_exclude=("mlx5_[123]",))
    assert pairs() == {("0", "mlx5_0", "switch"), ("1", "mlx5_0", "host_bridge")}


def test_virtual_functions_and_ports_that_never_had_a_cable_are_left_out(rig):
    rig.machine.port("mlx5_8").down()
    function = rig.machine.port("mlx5_9")
    (function.adapter.folder / "physfn").symlink_to(rig.ports[0].adapter.folder)
    assert set(by_label(rig.metrics(), "gpuvitals_rdma_port_up", "device")) == {
        f"mlx5_{n}" for n in range(4)
    }
    assert rig.node.state == "ok"


@pytest.mark.parametrize("witness", ["seen", "restart", "reboot", "traffic", "link_downed"])
def test_a_port_that_had_a_cable_and_is_down_fails_the_node(rig, witness):
    port = rig.ports[1]
    if witness == "traffic":
        port.count(port_rcv_data=1)
    elif witness == "link_downed":
        port.count(link_downed=1)
    else:
        rig.sample()
    port.down()
    if witness == "reboot":
        rig.machine.boot()
    if witness != "seen":
        rig.restart()

    assert rig.says() == ("failed", ("rdma_port_down", PORT))
    metrics = rig.metrics()
    assert metrics.value("gpuvitals_rdma_port_up", device="mlx5_1") == 0
    assert metrics.value("gpuvitals_rdma_port_rate_bytes_per_second", device="mlx5_1") is None
    rig.restart(rdma_exclude=("mlx5_1:1",))
    assert rig.says() == ("ok",)


def test_a_port_whose_state_cannot_be_read_does_not_pass_for_a_sound_one(rig):
    rig.sample()
    rig.ports[1].down()
    assert rig.says() == ("failed", ("rdma_port_down", PORT))
    (rig.ports[1].folder / "state").unlink()
    assert rig.says() == ("failed", ("rdma_port_down", PORT))
    assert rig.metrics().value("gpuvitals_rdma_port_up", device="mlx5_1") is None
    rig.restart()
    assert rig.says() == (None,)
    assert rig.node.unknown_because == f"the state of {PORT} cannot be read"


def test_a_port_that_waits_for_the_subnet_manager_says_so(rig):
    write(rig.ports[1].folder, state="2: INIT")
    assert "subnet manager" in rig.sample().faults[0].detail


def test_an_efa_port_follows_its_interface(rig):
    port = rig.machine.port("efa_0", "efa")
    rig.sample()
    write(port.interface, operstate="down", carrier=0)
    assert rig.says() == ("failed", ("rdma_port_down", "efa_0 port 1"))


def test_an_adapter_that_vanishes_is_down_unless_it_went_to_a_pod(rig):
    rig.sample()
    (rig.machine.sysfs / "class/infiniband/mlx5_0").unlink()
    rig.machine.unplug(rig.ports[1].adapter)
    assert rig.says() == ("failed", ("rdma_port_down", PORT))


@pytest.mark.parametrize("seen_in", ["state", "link_downed", "both", "carrier"])
def test_three_drops_are_flapping_however_they_are_seen(rig, seen_in):
    port = rig.machine.port("mlx5_4", "roce")
    states = [rig.sample().state]
    for drop in (1, 2, 3):
        if seen_in in ("state", "both"):
            port.down()
            rig.sample()
            port.up()
        if seen_in in ("link_downed", "both"):
            port.count(link_downed=drop)
        if seen_in == "carrier":
            write(port.interface, carrier_down_count=1 + drop)
        states.append(rig.sample(after=30).state)

    assert states == ["ok", "degraded", "degraded", "failed"]
    assert rig.metrics().value("gpuvitals_rdma_port_drops_total", device="mlx5_4") == 3
    assert rig.says() == ("failed", ("rdma_port_flapping", "mlx5_4 port 1"))
    assert rig.says(after=901) == ("ok",)


def test_a_port_is_slow_against_its_own_past_or_its_like_peers(rig):
    rig.machine.port("mlx5_7", board="MT_storage").up(gigabits=100)
    rig.ports[1].up(gigabits=200)
    assert rig.says() == ("degraded", ("rdma_port_slow", PORT))
    assert "runs at 200 of 400 Gb/s" in rig.node.faults[0].detail
    rig.ports[2].up(gigabits=200)
    assert rig.says() == ("degraded", ("rdma_port_slow", "mlx5_2 port 1"))


@pytest.mark.parametrize(
    ("counter", "tolerated", "too_many"),
    [
        ("symbol_error", 120, 121),
        ("local_link_integrity_errors", 0, 1),
        ("local_ack_timeout_err", 60, 61),
    ],
)
def test_errors_above_their_limit_degrade_the_node_for_a_while(rig, counter, tolerated, too_many):
    rig.sample()
    rig.ports[1].count(**{counter: tolerated}, rnr_nak_retry_err=999, port_xmit_wait=10**9)
    assert rig.says() == ("ok",)
    rig.ports[1].count(**{counter: too_many})
    assert rig.says() == ("degraded", ("rdma_errors", PORT))
    rig.ports[1].count(**{counter: 0})  # Someone has cleared it.
    assert rig.says(after=901) == ("ok",)


def test_saturated_unreadable_and_hanging_counters_cost_only_themselves(rig):
    port = rig.ports[1]
    port.count(link_downed=255, port_xmit_data=2**32 - 1, port_rcv_errors="N/A (no PMA)")
    unreadable, hanging = port.counter_file("packet_seq_err"), port.counter_file("symbol_error")
    for file, replace in ((unreadable, os.mkdir), (hanging, os.mkfifo)):
        file.unlink()
        replace(file)
    rig.sample()
    threads = threading.active_count()
    port.count(link_error_recovery=2)

    metrics = rig.metrics()

    absent = metrics.select("gpuvitals_rdma_counter_unavailable_info")
    assert {(s.labels["kind"], s.labels["reason"]) for s in absent} == {
        ("link_downed", "saturated"),
        ("port_xmit_data", "saturated"),
        ("port_rcv_errors", "unreadable"),
        ("packet_seq_err", "unreadable"),
        ("symbol_error", "timeout"),
    }
    errors = by_label(metrics, "gpuvitals_rdma_errors_total", "kind", device="mlx5_1")
    assert errors["link_error_recovery"] == 2
    assert not errors.keys() & {sample.labels["kind"] for sample in absent}
    assert metrics.value("gpuvitals_rdma_transmit_bytes_total", device="mlx5_1") is None
    assert rig.node.state == "ok"
    assert threading.active_count() <= threads

    writer = os.open(hanging, os.O_WRONLY)
    port.count(symbol_error=7)
    os.close(writer)
    eventually(lambda: rig.sample().ports[1].reading.counts.values.get("symbol_error") == 7)
