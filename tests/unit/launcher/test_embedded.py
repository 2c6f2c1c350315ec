"""The exporter inside `gpuvitals run`, with ranks that need no torch."""

import contextlib
import http.server
import json
import os
import signal
import socket
import subprocess
import sys
import threading
import time

import psutil
import pytest

from gpuvitals.launcher import embedded
from gpuvitals.settings import Settings
from gpuvitals.util.addresses import Address
from tests.support.exporter import GPUVITALS, Exporter, fetch
from tests.support.tools import RANK_PROCESS, free_port
from tests.support.waiting import eventually

pytestmark = pytest.mark.slow

RANK = (sys.executable, RANK_PROCESS)


@pytest.fixture
def port():
    return free_port()


@pytest.fixture
def start(spawn, port):
    def start(job_id, *flags):
        listen = f"--web.listen-address=127.0.0.1:{port}"
        run = spawn(*GPUVITALS, "run", listen, *flags, *RANK, job_id, stderr=subprocess.PIPE)
        run.rank_pid = int(run.stdout.readline())
        return run

    return start


def jobs_at(port):
    document = json.loads(fetch(f"http://127.0.0.1:{port}/json"))
    return {job["job_id"]: job["running"] for job in document["jobs"]}


def is_listening(port):
    with socket.socket() as connection:
        return connection.connect_ex(("127.0.0.1", port)) == 0


def exporters_of(run):
    found = []
    for child in psutil.Process(run.pid).children():
        with contextlib.suppress(psutil.Error):
            found += [child] * ("embedded_main" in " ".join(child.cmdline()))
    return found


def finish(run):
    _, errors = run.communicate("", timeout=60)
    assert run.returncode == 0
    return errors


def test_it_comes_back_when_killed_and_goes_with_the_command(start, port):
    run = start("job")
    eventually(lambda: jobs_at(port) == {"job": True})
    (first,) = exporters_of(run)
    first.kill()
    eventually(lambda: exporters_of(run)[0] != first and jobs_at(port) == {"job": True})
    (second,) = exporters_of(run)
    assert "Traceback" not in finish(run)
    assert not second.is_running()


def test_a_killed_run_leaves_its_job_alone_and_another_takes_over(start, port):
    first = start("first")
    eventually(lambda: jobs_at(port))
    second = start("second", "--quiet")
    eventually(lambda: jobs_at(port) == {"first": True, "second": True})
    assert exporters_of(second) == []
    os.kill(first.pid, signal.SIGKILL)
    eventually(lambda: exporters_of(second) and jobs_at(port) == {"first": True, "second": True})
    assert psutil.pid_exists(first.rank_pid)
    assert finish(second) == ""
    assert not is_listening(port)


def test_it_outlasts_the_signals_that_a_scheduler_sends_to_the_whole_job(start, port):
    run = start("job")
    eventually(lambda: jobs_at(port) == {"job": True})
    (exporter,) = exporters_of(run)
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGUSR1):
        exporter.send_signal(number)
    second = start("second")
    eventually(lambda: jobs_at(port) == {"job": True, "second": True})
    assert exporters_of(run) == [exporter]
    finish(second)
    finish(run)
    assert not exporter.is_running()


@pytest.mark.parametrize("suspended", [False, True])
def test_a_standalone_exporter_gets_its_port_back(start, port, suspended):
    run = start("job")
    eventually(lambda: jobs_at(port) == {"job": True})
    (embedded_exporter,) = exporters_of(run)
    standalone = Exporter(f"--web.listen-address=127.0.0.1:{port}")
    if suspended:
        embedded_exporter.suspend()
        try:
            eventually(lambda: "waiting for the exporter of a `gpuvitals run`" in standalone.log())
        finally:
            embedded_exporter.resume()
    with standalone:
        assert jobs_at(port) == {}  # It has a page folder of its own.
        assert psutil.pid_exists(run.rank_pid)
        assert "Traceback" not in finish(run)


def test_a_stranger_on_the_port_is_named_and_the_job_runs_on(start, port):
    with http.server.HTTPServer(("127.0.0.1", port), http.server.BaseHTTPRequestHandler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        run = start("job")
        assert "taken by another program" in run.stderr.readline()
        finish(run)
        server.shutdown()


def test_an_address_that_is_not_this_machines_is_named_and_the_job_runs_on(spawn):
    run = spawn(
        *(*GPUVITALS, "run", "--web.listen-address=192.0.2.1:9477", *RANK, "job"),
        stderr=subprocess.PIPE,
    )
    assert "cannot serve on 192.0.2.1:9477" in run.stderr.readline()
    finish(run)


def test_a_standalone_exporter_has_time_to_restart_before_run_takes_over(monkeypatch, env, port):
    monkeypatch.setattr(embedded, "LEAVE_FREE_FOR", 2.0)
    looks = []

    def is_free(address, is_free=embedded.is_free):
        looks.append((time.monotonic(), is_free(address)))
        return looks[-1][1]

    monkeypatch.setattr(embedded, "is_free", is_free)
    settings = Settings(
        listen_addresses=(Address("127.0.0.1", port),),
        page_dir=env["GPUVITALS_PAGE_DIR"],
        kmsg=env["GPUVITALS_PATH_KMSG"],
        pod_logs=env["GPUVITALS_PATH_POD_LOGS"],
        pod_resources=env["GPUVITALS_PATH_POD_RESOURCES"],
    )
    warnings = []
    with contextlib.ExitStack() as stack:
        with Exporter(f"--web.listen-address=127.0.0.1:{port}"):
            ours = embedded.EmbeddedExporter(settings, warnings.append)
            stack.callback(ours.stop)
            eventually(lambda: len(looks) > 1)
            assert not ours.is_serving
        eventually(lambda: ours.is_serving and jobs_at(port) == {})
    last_taken = max(at for at, free in looks if not free)
    assert any(free and at - last_taken > 1 for at, free in looks)
    assert warnings == []
