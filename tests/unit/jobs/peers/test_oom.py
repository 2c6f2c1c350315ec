"""The kernel's evidence that memory ran out, in the files of cgroup v1 and v2 and in its log."""

import os
import shutil

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpuvitals.host.oom import logged_kills
from gpuvitals.jobs.peers.oom import OomMonitor
from gpuvitals.jobs.verdicts.state import RankState
from gpuvitals.settings import Settings

PID, NOW = 4242, 1000.0
KILL = (
    "3,900,{at},-;{where} of memory: Killed process {pid} (python) total-vm:1895048kB, "
    "anon-rss:4194304kB, file-rss:19628kB, shmem-rss:0kB, UID:0 pgtables:1132kB oom_score_adj:0\n"
)
RUNNING = RankState(0, pid=PID)
KILLED = RankState(0, "killed", pid=PID, ended_seconds=1.0)


class Host:
    def __init__(self, folder, host_pids=True):
        self.folder = folder
        flags = 0x00200000 * host_pids
        self.write("proc/2/stat", f"2 (kthreadd) S 0 0 0 0 -1 {flags}" + " 0" * 43)
        paths = {name: str(folder / name) for name in ("sysfs", "kmsg")}
        self.monitor = OomMonitor(Settings(procfs=str(folder / "proc"), **paths))

    def write(self, name, text):
        (self.folder / name).parent.mkdir(parents=True, exist_ok=True)
        (self.folder / name).write_text(text)

    def sees(self, rank, now=NOW):
        self.monitor.update([rank], now)
        return self.monitor.with_finding(rank)


@pytest.mark.parametrize(
    ("membership", "counter"),
    [
        ("0::/job/task\n", "job/task/memory.events"),
        ("4:memory:/job/task\n0::/\n", "memory/job/task/memory.oom_control"),
    ],
)
@pytest.mark.parametrize("kills", [3, 4])
def test_a_count_that_rises_at_the_death_tells(tmp_path, membership, counter, kills):
    host = Host(tmp_path)
    host.write(f"proc/{PID}/cgroup", membership)
    host.write(f"sysfs/fs/cgroup/{counter}", "oom_kill_disable 0\noom_kill 3\n")
    host.sees(RUNNING, NOW - 2)
    host.write(f"sysfs/fs/cgroup/{counter}", f"oom_kill_disable 0\noom_kill {kills}\n")
    assert host.sees(KILLED).out_of_memory == ("host" if kills > 3 else "")


@pytest.fixture
def in_a_pod(tmp_path):
    host = Host(tmp_path)
    host.write(f"proc/{PID}/cgroup", "0::/pod/container\n")
    host.write("sysfs/fs/cgroup/pod/container/memory.max", f"{2**33}\n")
    for cgroup in ("pod", "pod/container"):
        host.write(f"sysfs/fs/cgroup/{cgroup}/memory.events", "oom_kill 0\n")
    host.sees(RUNNING, NOW - 100)
    for cgroup in ("pod", "pod/container"):
        host.write(f"sysfs/fs/cgroup/{cgroup}/memory.events", "oom_kill 1\n")
    return host


def test_the_parent_still_tells_once_the_container_has_gone(in_a_pod, tmp_path):
    shutil.rmtree(tmp_path / "sysfs/fs/cgroup/pod/container")
    assert in_a_pod.sees(KILLED).memory_evidence.endswith("its cgroup, with a limit of 8.0 GiB")


def test_an_earlier_kill_of_another_process_does_not(in_a_pod):
    in_a_pod.sees(RUNNING, NOW - 60)
    found = in_a_pod.sees(RankState(0, "killed", pid=PID, ended_seconds=1.0, error="SIGKILL"))
    assert (found.out_of_memory, "no out-of-memory kill" in found.memory_evidence) == ("", True)


def test_a_rank_that_another_signal_ended_is_left_alone(in_a_pod):
    terminated = RankState(0, "killed", pid=PID, ended_seconds=1.0, error="SIGTERM")
    assert in_a_pod.sees(terminated) == terminated


@pytest.mark.parametrize(
    ("pid", "at", "host_pids", "tells"),
    [
        (PID, 998, True, True),
        (7, 998, True, False),
        (PID, 500, True, False),
        (PID, 998, False, False),
    ],
    ids=["its own", "another pid", "its pid, long ago", "another pid namespace"],
)
def test_the_log_tells_even_of_a_rank_that_was_never_seen_alive(
    tmp_path, pid, at, host_pids, tells
):
    host = Host(tmp_path, host_pids)
    host.write("kmsg", KILL.format(at=at * 10**6, where="Out", pid=pid))
    found = host.sees(KILLED)
    assert (found.out_of_memory, found.error) == (("host", "SIGKILL") if tells else ("", ""))
    assert (
        "the host ran out of memory, and that pid 4242 held 4.0 GiB" in found.memory_evidence
    ) == tells


def test_the_log_names_a_loaders_worker_too(tmp_path):
    host = Host(tmp_path)
    host.write("kmsg", KILL.format(at=995 * 10**6, where="Memory cgroup out", pid=77))
    worker = {"dead_worker": "was killed by SIGKILL", "dead_worker_pid": 77}
    found = host.sees(
        RankState(0, "crashed", pid=PID, ended_seconds=1.0, error="RuntimeError", **worker)
    )
    assert (found.out_of_memory, found.error) == ("host", "RuntimeError")


def test_a_quoted_line_a_pipe_and_any_damage_are_no_kill_and_no_error(tmp_path):
    line = KILL.format(at=1, where="Out", pid=PID).encode()
    os.mkfifo(tmp_path / "pipe")
    (tmp_path / "log").write_bytes(b"6,1,1,-;audit: comm=" + line)
    assert logged_kills(str(tmp_path / "pipe")) == logged_kills(str(tmp_path / "log")) == []

    @given(st.integers(0, len(line)), st.binary(max_size=8))
    def check(at, noise):
        (tmp_path / "log").write_bytes(line[:at] + noise + line[at + 1 :])
        assert len(logged_kills(str(tmp_path / "log"))) <= 1

    check()
