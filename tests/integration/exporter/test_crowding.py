"""Neither clients nor jobs can take the exporter's event loop, descriptors or memory."""

import socket
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing

import psutil
import pytest

from tests.support.certificates import Authority, write_yaml
from tests.support.exporter import GPUVITALS, Exporter, fetch
from tests.support.pages import Bench
from tests.support.waiting import eventually

pytestmark = pytest.mark.slow

# The rendering of a scrape waits until the test has connected to this port and left again.
HELD_RENDERING = """
import socket, sys
from gpuvitals.cli.main import main
from gpuvitals.collectors.scrape import Scraper

port, render = int(sys.argv.pop(1)), Scraper.render

def held(*args, **options):
    with socket.create_connection(("127.0.0.1", port)) as test:
        test.recv(1)
    return render(*args, **options)

Scraper.render = held
sys.exit(main())
"""
SIGNAL_WHILE_THE_LOOP_CLOSES = """
import signal, sys
from asyncio.selector_events import BaseSelectorEventLoop as Loop
from gpuvitals.cli.main import main

close = Loop._close_self_pipe
Loop._close_self_pipe = lambda loop: (close(loop), signal.raise_signal(signal.SIGTERM))
sys.exit(main())
"""


@pytest.fixture
def bench(tmp_path):
    with closing(Bench(tmp_path / "pages")) as bench:
        yield bench


def connect(stack, exporter, count, first_bytes):
    for _ in range(count):
        client = stack.enter_context(socket.create_connection(("127.0.0.1", exporter.port)))
        client.sendall(first_bytes)


def test_health_answers_while_many_jobs_are_rendered(bench):
    for number in range(40):
        bench.rank(job_id=f"job-{number}").step()
    with socket.create_server(("127.0.0.1", 0)) as gate, ThreadPoolExecutor() as pool:
        program = (sys.executable, "-c", HELD_RENDERING, gate.getsockname()[1])
        with Exporter(f"--page-dir={bench.folder}", program=program) as exporter:
            eventually(lambda: len(exporter.json()["jobs"]) == 40)
            scrape = pool.submit(exporter.metrics)
            with gate.accept()[0]:
                assert fetch(f"{exporter.url}/health", timeout=5) == b"ok\n"
            assert len(scrape.result().select("gpuvitals_rank_up")) == 40


@pytest.mark.parametrize(("limits", "jobs"), [("128:4096", 40), ("256:256", 32)])
def test_a_crowd_of_clients_leaves_the_jobs_their_descriptors(bench, limits, jobs):
    program = ("prlimit", f"--nofile={limits}", *GPUVITALS)
    flags = f"--page-dir={bench.folder}", "--sample.interval=100ms"
    with Exporter(*flags, program=program) as exporter, ExitStack() as stack:
        connect(stack, exporter, 300, b"GET /met")
        for number in range(40):
            bench.rank(job_id=f"job-{number}").step()

        eventually(lambda: len(exporter.json()["jobs"]) == jobs, timeout=8)
        metrics = exporter.metrics()

    assert metrics.value("gpuvitals_probe_pages_skipped_total", reason="limit") == 40 - jobs
    assert not metrics.select("gpuvitals_sample_stage_failed_info")


def test_unfinished_handshakes_take_little_memory(tmp_path):
    identity = Authority(tmp_path).issue("127.0.0.1")
    config = write_yaml(tmp_path / "web.yml", {"tls_server_config": identity._asdict()})
    with Exporter(f"--web.config.file={config}", ready=False) as exporter, ExitStack() as stack:
        process = psutil.Process(exporter.process.pid)
        before, descriptors = process.memory_info().rss, process.num_fds()
        connect(stack, exporter, 250, b"\x16")
        eventually(lambda: process.num_fds() >= descriptors + 245)

        assert process.memory_info().rss - before < 32 << 20


def test_a_second_signal_during_shutdown_prints_no_traceback():
    with Exporter(program=(sys.executable, "-c", SIGNAL_WHILE_THE_LOOP_CLOSES)) as exporter:
        exporter.stop()
        assert "wakeup" not in exporter.log()
