"""Pages of real processes, here and in containers."""

import contextlib
import os
import signal
import sys
import threading

import psutil
import pytest

from gpuvitals.jobs.monitor import JobMonitor
from gpuvitals.jobs.pages import folders, process
from gpuvitals.settings import Settings
from gpuvitals.workloads.model import Owner
from tests.support.tools import RANK_PROCESS, require_root, require_tool
from tests.support.waiting import eventually

RANK = (sys.executable, RANK_PROCESS)


def watching(**settings):
    monitor = JobMonitor(Settings(**settings), lambda pid: Owner(pod=f"pod-of-{pid}"))
    return contextlib.closing(monitor)


def ranks_of(monitor):
    return {job.job_id: job.ranks[0] for job in monitor.sample(()).jobs}


@pytest.mark.parametrize("has_locks", [True, False])
def test_a_process_is_seen_to_stop_go_on_and_die(spawn, env, monkeypatch, has_locks):
    if not has_locks:
        monkeypatch.setattr(process, "_lock_holder", lambda _: None)
    rank = spawn(*RANK, "job")
    rank.stdout.readline()
    with watching(page_dir=env["GPUVITALS_PAGE_DIR"]) as monitor:
        assert ranks_of(monitor)["job"].owner.pod == f"pod-of-{rank.pid}"
        # The killed one stays a zombie, as under a launcher that is itself stuck.
        for name, life in [("STOP", "stopped"), ("CONT", "running"), ("KILL", "killed")]:
            rank.send_signal(getattr(signal, f"SIG{name}"))
            eventually(lambda life=life: ranks_of(monitor)["job"].state.life == life)
        assert ranks_of(monitor)["job"].state.pid == rank.pid


@pytest.fixture
def node(tmp_path, monkeypatch):
    """A procfs that shows only the test's containers, and a default folder that only they have."""
    require_root()
    (tmp_path / "proc").mkdir()
    (tmp_path / "proc/self").symlink_to(str(os.getpid()))
    (tmp_path / "shm").mkdir()
    monkeypatch.setattr(folders, "DEFAULT_PARENT", str(tmp_path / "shm"))
    monkeypatch.setattr(folders, "SEARCH_EVERY", 0)
    monkeypatch.setattr(folders, "PATIENCE", 60)
    return tmp_path


def start_container(spawn, env, node, job_id, prepare=""):
    """Returns the pid that the rank has outside."""
    shm = node / "shm"
    script = f'mount -t tmpfs none {shm} && {prepare} exec "$@"'
    container = spawn(
        *(require_tool("unshare"), "--mount", "--pid", "--fork", "--mount-proc", "--kill-child"),
        *("sh", "-c", script, "sh", *RANK, job_id),
        env={**env, "GPUVITALS_PAGE_DIR": f"{shm}/gpuvitals-0"},
    )
    assert container.stdout.readline() == "1\n"
    (rank,) = psutil.Process(container.pid).children()
    (node / f"proc/{rank.pid}").symlink_to(f"/proc/{rank.pid}")
    return rank.pid


@pytest.mark.parametrize("shares_pids", [True, False])
def test_ranks_in_containers_get_their_host_pids_and_outlive_them(spawn, env, node, shares_pids):
    if not shares_pids:  # As when the host's procfs is mounted into the exporter's container.
        (node / "proc/self").unlink()
    with watching(procfs=str(node / "proc")) as monitor:
        assert ranks_of(monitor) == {}
        pids = {name: start_container(spawn, env, node, name) for name in ("one", "two")}
        assert os.listdir(node / "shm") == []
        assert {name: rank.state.pid for name, rank in ranks_of(monitor).items()} == pids
        os.kill(pids["one"], signal.SIGKILL)
        eventually(lambda: ranks_of(monitor)["one"].state.life == "killed")
        ranks = ranks_of(monitor)
    assert (ranks["one"].owner.pod, ranks["two"].state.life) == (f"pod-of-{pids['one']}", "running")
    assert ranks["one"].state.steps >= 2


def test_a_folder_that_is_a_link_is_not_followed(spawn, env, node):
    (node / "elsewhere").mkdir()
    link = f"ln -s {node}/elsewhere {node}/shm/gpuvitals-0 &&"
    start_container(spawn, env, node, "linked", prepare=link)
    start_container(spawn, env, node, "plain")
    assert len(os.listdir(node / "elsewhere")) == 1
    with watching(procfs=str(node / "proc")) as monitor:
        assert list(ranks_of(monitor)) == ["plain"]


def test_with_a_page_folder_containers_are_not_searched(spawn, env, node):
    start_container(spawn, env, node, "job")
    with watching(procfs=str(node / "proc"), page_dir=env["GPUVITALS_PAGE_DIR"]) as monitor:
        assert ranks_of(monitor) == {}


def test_a_container_whose_root_hangs_holds_up_neither_the_sample_nor_the_others(
    spawn, env, node, monkeypatch
):
    pids = {name: start_container(spawn, env, node, name) for name in ("hanging", "fine")}
    thawed, waiting = threading.Event(), []

    def folders_under(root, visited, real=folders._folders_under):
        if root.endswith(f"/{pids['hanging']}/root") and not thawed.is_set():
            waiting.append(root)
            thawed.wait()
        return real(root, visited)

    monkeypatch.setattr(folders, "_folders_under", folders_under)
    monkeypatch.setattr(folders, "PATIENCE", 0.1)
    with watching(procfs=str(node / "proc")) as monitor:
        eventually(lambda: list(ranks_of(monitor)) == ["fine"] and waiting)
        assert [list(ranks_of(monitor)) for _ in range(3)] == [["fine"]] * 3
        assert len(waiting) == 1
        thawed.set()
        eventually(lambda: list(ranks_of(monitor)) == ["fine", "hanging"])
