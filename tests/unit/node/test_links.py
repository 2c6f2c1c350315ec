"""Which of the node's troubles a rank takes to its job's verdict."""

import os
from dataclasses import dataclass

import pytest
from msgspec.structs import replace

from gpuvitals.devices.model import NvLink
from gpuvitals.jobs.pages.watched import Moment
from gpuvitals.jobs.peers.links import with_links
from gpuvitals.jobs.verdicts.state import RankState
from tests.support.sysfs import write


@dataclass
class Started:
    state: RankState
    started_at: float


def links(rig, gpu, running_for=1000, **fields):
    state = RankState(gpu, pid=os.getpid(), gpu=gpu, gpu_uuid=f"GPU-{gpu}", **fields)
    now = Moment(rig.now, 5000.0)
    rank = with_links(Started(state, now.unix - running_for), rig.node, rig.devices, "/proc", now)
    return list(rank.state.links)


def test_a_port_concerns_every_rank_and_a_gpus_links_only_its_own(rig):
    def nvlinks(up, errors):
        rig.devices[1] = replace(rig.devices[1], nvlinks=(NvLink(3, up, {"crc": errors}),))

    nvlinks(True, 5)
    rig.set(1, pcie_link_width=4)
    rig.sample()
    nvlinks(False, 75)
    rig.ports[3].count(symbol_error=400)
    rig.sample(after=20)

    assert [(fault.component, fault.what) for fault in links(rig, 1)] == [
        ("NVLink 3 of GPU 1", "is down"),
        ("mlx5_3 port 1", "counted 400 symbol_error"),
        ("NVLink 3 of GPU 1", "counted 70 crc errors"),
        ("the PCIe link of GPU 1", "runs on 4 of 16 lanes"),
    ]
    assert [fault.component for fault in links(rig, 0)] == ["mlx5_3 port 1"]


def test_old_errors_are_kept_only_by_a_rank_that_has_been_stuck_since(rig):
    rig.sample()
    rig.ports[0].count(symbol_error=400)
    rig.sample()
    rig.sample(after=600)
    assert links(rig, 0) == []
    assert [fault.began_seconds for fault in links(rig, 0, idle_seconds=590)] == [600]
    assert links(rig, 0, idle_seconds=900, ended_seconds=800) == []


def test_a_port_that_went_down_before_the_job_began_has_no_date(rig):
    rig.sample()
    rig.ports[0].down()
    rig.sample()
    rig.sample(after=100)
    assert [fault.began_seconds for fault in links(rig, 0, running_for=200)] == [100]
    assert [fault.began_seconds for fault in links(rig, 0, running_for=50)] == [None]


@pytest.mark.parametrize(
    ("cpus", "distant"), [("0-4095", False), ("5000-5063,6000", True), ("", False)]
)
def test_a_rank_that_may_use_no_cpu_near_its_gpu_is_distant(rig, cpus, distant):
    write(rig.gpus[0].folder, local_cpulist=cpus)
    rig.sample()
    assert [fault.kind for fault in links(rig, 0)] == ["numa"] * distant
