import contextlib
import shutil
import socket
import subprocess
import sys
import threading
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpuvitals.devices.model import Device, MigInstance, Process, SourceState, Status
from gpuvitals.workloads import background, grpc
from gpuvitals.workloads.kubelet import list_grants, parse_reply
from gpuvitals.workloads.model import Owner, SourceError
from tests.support.host import pod_uid
from tests.support.kubelet import Kubelet, claim, pod
from tests.support.waiting import eventually

LIST = "/v1.PodResourcesLister/List"
GPUS = [Device(0, "GPU-a", minor=2), Device(1, "GPU-b", minor=0), Device(2, "GPU-c", minor=1)]


def when(owners, reason="", devices=GPUS):
    """The first ownership in which the kubelet is down for this reason or, with none, is up."""

    def check():
        ownership = owners.attribute(devices)
        return ownership.sources["kubelet"].reason == reason and ownership

    return eventually(check)


def pods_of(ownership):
    return {uuid: [one.pod for one in owners] for uuid, owners in ownership.of_device.items()}


def test_an_allocated_gpu_has_an_owner_with_no_process_on_it(kubelet, host, attributor):
    host.pod_process(10, "idle")
    kubelet.answer(
        pod("idle", "GPU-a"),
        pod("renamed", "GPU-b", resource="example.com/h100"),
        pod("network", "0000:3b:00.1", resource="nvidia.com/hostdev"),
    )
    ownership = when(attributor(pod_resources=str(Path(kubelet.socket).parent)))
    assert ownership.of_device["GPU-a"] == (Owner("ml", "idle", "main"),)
    assert ownership.of_device["GPU-a"][0].pod_uid == pod_uid("idle")
    assert pods_of(ownership) == {"GPU-a": ["idle"], "GPU-b": ["renamed"]}
    assert [ownership.may_be_allocated(gpu.uuid) for gpu in GPUS] == [True, True, False]


def test_the_number_in_a_gke_id_is_the_minor_and_not_the_index(kubelet, attributor):
    kubelet.answer(pod("whole", "nvidia0"), pod("share", "nvidia2/vgpu3"), pod("gone", "nvidia7"))
    ownership = when(attributor(pod_resources=kubelet.socket))
    assert pods_of(ownership) == {"GPU-b": ["whole"], "GPU-a": ["share"]}
    assert ownership.allocations["GPU-a"][0].replica == "3"
    assert ownership.unresolved["device"] == 1


def test_claims_are_resolved_or_counted_but_never_guessed(kubelet, attributor):
    kubelet.answer(
        pod("by-name", claims=[claim("gpu-0"), claim("channel-0", "compute-domain.nvidia.com")]),
        pod("by-cdi", claims=[claim("", driver="", cdi=["k8s.gpu.nvidia.com/device=GPU-a"])]),
        pod("on-demand", claims=[claim("gpu-2-mig-1g10gb-19-4")]),
    )
    ownership = when(attributor(pod_resources=kubelet.socket))
    assert pods_of(ownership) == {"GPU-b": ["by-name"], "GPU-a": ["by-cdi"]}
    assert ownership.unresolved["dra_claim"] == 1
    assert ownership.may_be_allocated("GPU-c")


def test_a_claim_may_name_its_mig_profile_by_number(kubelet, attributor):
    names = {"3g.40gb": "9-4-4", "1g.20gb": "15-2-2", "1g.10gb": "19-0-1", "1g.10gb+me": "20-1-1"}
    instances = tuple(MigInstance(n, profile, (f"MIG-{n}",)) for n, profile in enumerate(names))
    kubelet.answer(*(pod(each, claims=[claim(f"gpu-2-mig-{each}")]) for each in names.values()))
    devices = [Device(0, "GPU-a", minor=2, instances=instances)]
    owners = when(attributor(pod_resources=kubelet.socket), devices=devices).of_instance
    assert [[one.pod for one in owners["GPU-a", n]] for n in range(4)] == [
        [name] for name in names.values()
    ]


def test_one_visible_instance_is_not_given_to_two_claims_on_different_slices(kubelet, attributor):
    devices = [Device(0, "GPU-a", minor=2, instances=(MigInstance(9, "1g.10gb", ("MIG-a",)),))]
    first, second = (claim(f"gpu-2-mig-1g10gb-19-{start}") for start in (0, 4))
    kubelet.answer(pod("a", claims=[first]), pod("sharer", claims=[first]))
    shared = when(attributor(pod_resources=kubelet.socket), devices=devices)
    assert pods_of(shared) == {"GPU-a": ["a", "sharer"]}

    kubelet.answer(pod("a", claims=[first]), pod("b", claims=[second]))
    rivals = when(attributor(pod_resources=kubelet.socket), devices=devices)
    assert (pods_of(rivals), rivals.unresolved["dra_claim"]) == ({}, 2)


def test_a_partitioned_gpu_keeps_its_owners_when_it_is_lost(kubelet, attributor):
    kubelet.answer(pod("small", "MIG-a"), pod("old-driver", "MIG-GPU-a/3/0"))
    owners = attributor(pod_resources=kubelet.socket)
    instances = MigInstance(9, "1g.10gb", ("MIG-a",)), MigInstance(3, "2g.20gb", ("MIG-b",))
    when(owners, devices=[Device(0, "GPU-a", instances=instances)])
    lost = when(owners, devices=[Device(0, "GPU-a", nvml=SourceState(Status.UNAVAILABLE))])
    assert pods_of(lost) == {"GPU-a": ["old-driver", "small"]}
    assert lost.of_instance["GPU-a", 9] == (Owner("ml", "small", "main"),)


def test_a_pod_is_one_owner_whether_allocated_running_or_both(kubelet, host, attributor):
    kubelet.answer(pod("both", "GPU-a::0", "GPU-a::1"), pod("idle", "GPU-a::2"))
    host.pod_process(10, "both", containers=("main", "sidecar"))
    host.pod_process(11, "a-squatter")
    host.process(12, name="nvidia-cuda-mps")
    devices = [Device(0, "GPU-a", processes=tuple(Process(pid, 1, 1) for pid in (10, 11, 12)))]
    ownership = when(attributor(pod_resources=kubelet.socket), devices=devices)
    assert ownership.of_device["GPU-a"] == tuple(
        Owner("ml", name, "main") for name in ("both", "idle", "a-squatter")
    )


def test_an_allocation_vouches_for_a_pid_in_another_namespace(kubelet, host, attributor):
    shutil.rmtree(host.procfs / "2")
    kubelet.answer(pod("holder", "GPU-a"))
    host.pod_process(10, "holder")
    host.pod_process(11, "stranger")
    devices = [Device(0, "GPU-a", processes=(Process(10, 1, 1), Process(11, 1, 1)))]
    assert list(when(attributor(pod_resources=kubelet.socket), devices=devices).of_process) == [10]


def test_owners_outlast_a_short_outage_but_not_a_long_one(kubelet, attributor, monkeypatch):
    kubelet.answer(pod("train", "GPU-a"))
    patient = attributor(pod_resources=kubelet.socket)
    monkeypatch.setattr(background, "GRACE", 3600)
    when(patient)
    kubelet.answer(error="rejected by rate limit")
    assert pods_of(when(patient, "refused")) == {"GPU-a": ["train"]}

    monkeypatch.setattr(background, "GRACE", 0.3)
    kubelet.answer(pod("next", "GPU-a"))
    eventually(lambda: pods_of(patient.attribute(GPUS)) == {"GPU-a": ["next"]})
    kubelet.answer(error="rejected by rate limit")
    eventually(lambda: not patient.attribute(GPUS).of_device)
    assert when(patient, "refused").may_be_allocated("GPU-c")


@pytest.mark.slow
def test_a_kubelet_that_starts_late_or_restarts_is_found(attributor):
    kubelet = Kubelet()
    owners = attributor(pod_resources=kubelet.socket)
    assert "kubelet" not in owners.attribute(GPUS).sources
    with kubelet:
        when(owners)
        kubelet.stop()
        when(owners, "unreachable")
        kubelet.answer(pod("train", "GPU-a"))
        kubelet.start()
        assert pods_of(when(owners)) == {"GPU-a": ["train"]}


def test_a_silent_kubelet_does_not_hold_up_the_sample(kubelet, attributor, monkeypatch):
    monkeypatch.setattr(background, "_FIRST_POLL_TIMEOUT", 0)
    kubelet.answer(delay=60)
    ownership = attributor(pod_resources=kubelet.socket).attribute(GPUS)
    assert ownership.sources["kubelet"].reason == "pending"
    assert ownership.may_be_allocated("GPU-a")
    with pytest.raises(SourceError) as caught:
        grpc.call(kubelet.socket, LIST, timeout=0.1)
    assert caught.value.reason == "timeout"


def test_a_reply_may_pass_grpcs_usual_limit_but_not_ours(kubelet, monkeypatch):
    kubelet.answer(pod("last", "GPU-a"), padding=6 << 20)
    assert [grant.owner.pod for grant in list_grants(kubelet.socket)] == ["last"]
    monkeypatch.setattr(grpc, "MAX_REPLY", 1 << 20)
    with pytest.raises(SourceError, match="over 1 MiB"):
        list_grants(kubelet.socket)


def test_the_kubelets_own_error_is_quoted(kubelet):
    kubelet.answer(error="rejected: 100% full")
    with pytest.raises(SourceError, match="gRPC status 8: rejected: 100% full"):
        list_grants(kubelet.socket)


def test_a_socket_that_speaks_something_else_is_an_error_with_a_reason(tmp_path, monkeypatch):
    def answer():
        with server.accept()[0] as peer:
            peer.recv(4096)
            peer.sendall(b"HTTP/1.1 400 Bad Request\r\n\r\n")

    monkeypatch.chdir(tmp_path)
    with socket.create_server("other.sock", family=socket.AF_UNIX) as server:
        threading.Thread(target=answer).start()
        with pytest.raises(SourceError) as caught:
            list_grants("other.sock")
    assert caught.value.reason in ("malformed", "unreachable")


def test_a_damaged_reply_gives_printable_grants_or_a_reason(kubelet):
    kubelet.answer(pod("a", "GPU-a", "GPU-b"), pod("b", claims=[claim("gpu-0", cdi=["x=MIG-1"])]))
    reply = grpc.call(kubelet.socket, LIST, timeout=60)
    assert len(parse_reply(reply)) == 3

    @given(st.integers(0, len(reply)), st.integers(0, 4), st.binary(max_size=4))
    def check(position, cut, inserted):
        with contextlib.suppress(SourceError):
            for grant in parse_reply(reply[:position] + inserted + reply[position + cut :]):
                assert grant.owner.pod
                assert "".join((*grant.owner.label_values(), grant.device_id)).isprintable()

    check()


@pytest.mark.parametrize(
    ("reply", "cause"),
    [
        (b"\x08\x01" * 1_000_000, "over 200000 fields"),
        (b"\x0b" * 1_000_000, "a field of type 3"),
        (b"\xff" * 1_000_000, "a number with no end"),
        (b"\x0a\xff\xff\xff\xff\x7f", "ends inside a field"),
    ],
    ids=["many", "nested", "endless", "short"],
)
def test_oversized_and_nested_replies_are_refused(reply, cause):
    with pytest.raises(SourceError, match=cause):
        parse_reply(reply)


def test_without_a_kubelet_its_client_is_not_loaded(host):
    script = f"""
import sys, threading
from gpuvitals.settings import Settings
from gpuvitals.workloads.attribution import Attributor
Attributor(Settings(procfs="{host.procfs}", pod_resources="{host.procfs}/none")).attribute([])
assert "h2" not in sys.modules and threading.active_count() == 1
"""
    subprocess.run([sys.executable, "-c", script], check=True)
