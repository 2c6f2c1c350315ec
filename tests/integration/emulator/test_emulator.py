"""Other tests take the emulator's word for the truth, so these check its model and its log."""

import signal
import subprocess
import sys

import pytest

from tests.support.emulator import Emulator, EmulatorUnavailableError, build
from tests.support.emulator.truth import Record
from tests.support.launching import run_scenarios
from tests.support.standin import MIB, StandIn
from tests.support.tools import ROOT

pytestmark = pytest.mark.slow

MILLISECOND, LATENCY = 10**6, 20_000
NOT_READY = 600


@pytest.fixture(scope="module")
def emulator(tmp_path_factory):
    folder = tmp_path_factory.mktemp("gpus")
    return Emulator(folder, cuda_order=[1, 0, 3, 2], memory_mib=4096, nccl_us=LATENCY / 1000)


@pytest.fixture(scope="module")
def jobs(emulator, tmp_path_factory):
    options = {"ranks": 2, "env": emulator.job_env, "python": emulator.python}
    return run_scenarios(
        "tests.integration.emulator.scenarios", tmp_path_factory.mktemp("jobs"), **options
    )


def records(rows):
    return [Record(**row) for row in rows]


def test_small_operations_move_their_values(jobs):
    assert jobs["values"].results == [[[3, 20], [3, 4], [6], [7]]] * 2


def test_a_collective_ends_after_its_last_rank_at_the_speed_of_the_slowest_wire(jobs):
    early, late = (records(rank["nccl"]) for rank in jobs["late_rank_then_slow_wire"].results)
    assert [(record.op, record.bytes) for record in early] == [("all_reduce", 10**6)] * 2
    assert early[0].arrived == late[0].start >= early[0].issued + 50 * MILLISECOND
    for rank in (early, late):
        on_the_wire = [record.end - record.arrived - LATENCY for record in rank]
        assert on_the_wire == [MILLISECOND, 10 * MILLISECOND]


def test_a_wait_names_both_streams_and_stalls_until_the_awaited_work_ends(jobs):
    rank = jobs["late_rank_then_slow_wire"].results[0]
    collective = records(rank["nccl"])[0]
    stall = next(wait for wait in records(rank["waits"]) if wait.stream == 0)
    assert stall.source == collective.stream != 0
    assert stall.duration >= 50 * MILLISECOND
    assert stall.end >= collective.end


@pytest.mark.parametrize("name", ["small_sends", "small_broadcasts"])
def test_a_sender_finishes_without_its_receiver_until_the_buffer_is_full(jobs, name):
    sent, received = map(records, jobs[name].results)
    assert [record.end < received[0].start for record in sent] == [True, True, False]
    assert len(received) == 3


def test_a_graph_replays_its_collectives_and_a_capture_forbids_synchronising(jobs):
    assert jobs["graph"].results == [[3, ["stream_synchronize"]]] * 2


def test_the_log_has_each_allocation_wait_and_synchronisation(jobs):
    side, log = jobs["harm"].results[0]
    assert log == [
        ["malloc", "device", 0, 32 * MIB],
        ["sync", "free", 0, 0],
        ["free", "device", 0, 32 * MIB],
        ["wait", "event", side, 0],
        ["sync", "stream", side, 0],
    ]
    assert jobs["harm"].results[1] == [side, log]


def test_the_driver_answers_for_an_event_on_a_thread_without_a_context(jobs):
    assert jobs["events_without_a_context"].results == [[[0, NOT_READY], None]] * 2


def test_a_fault_reaches_the_job_as_cudas_own_error(jobs):
    assert "an illegal memory access" in jobs["illegal_address"].logs[0]


def test_devices_are_the_stand_ins_in_cudas_order_and_as_the_job_selects_them(emulator, jobs):
    gpus = emulator.driver.gpus
    assert jobs["identity"].results == [[gpus[3].uuid, 4096 * MIB], [gpus[1].uuid, 4096 * MIB]]


def test_processes_on_one_gpu_see_each_others_memory(jobs):
    assert jobs["one_gpu_for_both"].results == [400 * MIB + 2 * StandIn.CONTEXT_BYTES] * 2


def test_torchs_watchdog_hears_of_a_dead_peer_only_where_nccl_would(jobs):
    assert jobs["dead_peer_on_nvlink"].codes == [0, 1]
    assert jobs["dead_peer_on_sockets"].codes == [-signal.SIGABRT, 1]
    assert "ncclRemoteError" in jobs["dead_peer_on_sockets"].logs[0]


def test_a_python_without_the_cuda_build_is_refused_with_the_reason(tmp_path):
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path], check=True)
    with pytest.raises(EmulatorUnavailableError, match="no CUDA build of torch"):
        build.libraries(str(tmp_path / "bin" / "python"))


def test_the_package_needs_only_the_standard_library():
    command = [
        sys.executable,
        "-S",
        "-c",
        "import tests.support.emulator, tests.support.emulator.truth",
    ]
    subprocess.run(command, cwd=ROOT, check=True)
