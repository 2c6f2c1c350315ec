"""A job that is started without stdin, stdout or stderr."""

import itertools
import os
import socket
import subprocess
import sys

import psutil
import pytest

from tests.support.exporter import GPUVITALS, fetch
from tests.support.tools import free_port
from tests.support.waiting import eventually

COMBINATIONS = [
    pytest.param(closed, id="".join(map(str, closed)))
    for size in (1, 2, 3)
    for closed in itertools.combinations(range(3), size)
]
ALL = (0, 1, 2)


def without(closed, *words):
    return ["sh", "-c", 'exec "$@" ' + " ".join(f"{fd}>&-" for fd in closed), "sh", *words]


def standard_targets(pid):
    paths = {fd: f"/proc/{pid}/fd/{fd}" for fd in ALL}
    return {fd: os.readlink(path) for fd, path in paths.items() if os.path.lexists(path)}


@pytest.mark.parametrize("closed", COMBINATIONS)
def test_run_keeps_the_status_and_the_command_finds_them_closed(env, tmp_path, closed):
    script = "for n in 0 1 2; do [ -e /proc/$$/fd/$n ] || s=$s$n; done; echo $s >closed; exit 7"
    words = without(closed, *GPUVITALS, "run", "--no-serve", "--", "sh", "-c", script)
    result = subprocess.run(words, env=env, cwd=tmp_path, input="", capture_output=True, text=True)
    assert (result.returncode, result.stdout, result.stderr) == (7, "", "")
    assert (tmp_path / "closed").read_text().strip() == "".join(map(str, closed))


def test_a_mistake_does_not_go_to_stdout_for_lack_of_stderr(env):
    result = subprocess.run(without([2], *GPUVITALS, "run"), env=env, capture_output=True)
    assert (result.returncode, result.stdout) == (2, b"")


@pytest.mark.slow
def test_no_pipe_or_socket_of_run_or_its_exporter_takes_their_place(spawn):
    address = f"127.0.0.1:{free_port()}"
    process = spawn(
        *without(ALL, *GPUVITALS, "run", f"--web.listen-address={address}", "sleep", "600")
    )

    def serves():
        try:
            return fetch(f"http://{address}/health")
        except OSError:
            return None

    eventually(serves)
    children = psutil.Process(process.pid).children()
    (exporter,) = (child for child in children if "embedded_main" in " ".join(child.cmdline()))
    assert set(standard_targets(process.pid).values()) == {os.devnull}
    assert standard_targets(exporter.pid)[2] == os.devnull


@pytest.mark.parametrize("closed", COMBINATIONS)
def test_the_page_leaves_them_closed(tmp_path, closed):
    script = f"""
import os, sys
from gpuvitals.probe.page_file import PageFile
page = PageFile(sys.argv[1], "1-2-3.page", 8192, 4096)
page.publish()
assert page.reserve(4096, 4096)
assert not any(os.path.lexists(f"/proc/self/fd/{{fd}}") for fd in {closed})
"""
    subprocess.run(without(closed, sys.executable, "-c", script, tmp_path), input=b"", check=True)


def test_what_the_job_prints_never_reaches_the_rendezvous(spawn, env):
    script = """
import os, time
from gpuvitals.probe import rendezvous
rendezvous.start(1, 2, print)
time.sleep(600)
"""
    with socket.create_server(("127.0.0.1", 0)) as store:
        store.settimeout(60)
        url = f"tcp://127.0.0.1:{store.getsockname()[1]}"
        words = without(ALL, sys.executable, "-c", script)
        process = spawn(*words, env={**env, "GPUVITALS_RENDEZVOUS": url})
        with store.accept()[0]:
            targets = standard_targets(process.pid)
    assert not [target for target in targets.values() if target.startswith("socket:")]


def test_the_file_store_opens_nothing_on_them(tmp_path):
    script = """
import os, sys, threading
from gpuvitals.probe import rendezvous
free, met = [], threading.Event()
def audit(event, args):
    if event == "open" and str(args[0]).startswith(sys.argv[1]):
        free.append(any(not os.path.lexists(f"/proc/self/fd/{fd}") for fd in range(3)))
sys.addaudithook(audit)
os.environ["GPUVITALS_RENDEZVOUS"] = f"file://{sys.argv[1]}"
os.environ["GPUVITALS_ADVERTISE_ADDRESS"] = "127.0.0.1:9"
rendezvous.start(1, 2, lambda membership: met.set())
assert met.wait(60) and free and not any(free)
"""
    subprocess.run(without(ALL, sys.executable, "-c", script, tmp_path), check=True)


def test_a_stream_that_the_job_sets_while_the_probe_opens_a_file_stays(tmp_path):
    script = """
import errno, os, sys
from gpuvitals.probe.descriptors import above_standard_streams
with above_standard_streams:
    try:
        os.write(1, b"lost")
    except OSError as error:
        assert error.errno == errno.EBADF
    os.dup2(os.open(sys.argv[1], os.O_WRONLY | os.O_CREAT), 1)
os.write(1, b"kept")
"""
    subprocess.run(without([1], sys.executable, "-c", script, tmp_path / "log"), check=True)
    assert (tmp_path / "log").read_text() == "kept"
