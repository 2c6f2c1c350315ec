"""Greedy tenants take all that they can, beside one modest job that must not notice.

python -m benchmarks.chaos.tenants FOLDER   writes their pages, and holds them until stdin closes
"""

import fcntl
import os
import re
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from benchmarks.chaos.watch import SECONDS_TO_ANSWER
from benchmarks.ranks import Job
from gpuvitals.jobs.pages.registry import MAX_PAGES, MAX_SERIES
from gpuvitals.probe.formats import layout
from gpuvitals.probe.page import PageWriter
from tests.support.tools import ROOT
from tests.support.waiting import eventually

SECONDS_TO_SCRAPE = 5.0  # Half of Prometheus's default timeout.
SCRAPES = 3
_SERIES_OF_A_JOB = re.compile(r'^gpuvitals_\w+\{[^\n]*job_id="', re.M)
_POWER = re.compile(r"^gpuvitals_power_watts\{.*\} (\S+)$", re.M)
_MODEST_RANK = re.compile(r'^gpuvitals_rank_up\{job_id="modest",rank="\d"\} 1', re.M)


def crowd(exporter, watch, pages, uuids):
    """Scrapes are too large to parse at the pace of a storm, so a crowd has a turn of its own."""
    modest = Job(pages, "modest", uuids[:2])
    try:
        eventually(lambda: len(_MODEST_RANK.findall(exporter.get("/metrics").decode())) == 2)
        command = [sys.executable, "-m", __name__, pages]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        with subprocess.Popen(command, cwd=ROOT, **pipes) as greedy, ThreadPoolExecutor() as pool:
            written = pool.submit(greedy.stdout.readline)
            while not written.done():
                _scrape(exporter, watch, pool, len(uuids))
            assert written.result(), "the greedy tenants could not write their pages"
            for _ in range(SCRAPES):
                text = _scrape(exporter, watch, pool, len(uuids))
        assert "gpuvitals_probe_pages_omitted{" in text, "nothing was counted as left out"
        assert "gpuvitals_reports_up 1" in text, "reports did not come back"
    finally:
        modest.finish()


def _scrape(exporter, watch, pool, gpus):
    asked_at = time.monotonic()
    scrape = pool.submit(watch.get, "/metrics", seconds=SECONDS_TO_SCRAPE)
    while not scrape.done():
        watch.get("/health", seconds=SECONDS_TO_ANSWER)
        time.sleep(0.1)
    text = scrape.result().decode()
    powers = _POWER.findall(text)
    assert len(powers) == gpus, f"GPU readings are missing\n{exporter.log()[-3000:]}"
    watch.check_fresh(asked_at, map(float, powers))
    watch.most_job_series = max(watch.most_job_series, len(_SERIES_OF_A_JOB.findall(text)))
    assert watch.most_job_series <= MAX_SERIES
    assert "stage_failed_info{" not in text, f"a stage failed or fell behind: {os.getloadavg()}"
    assert len(_MODEST_RANK.findall(text)) == 2, f"a job is hidden\n{exporter.log()[-3000:]}"
    return text


def _template(folder, is_large, has_ended):
    page = PageWriter(folder, {"rank": 0, "world_size": 1}, time.monotonic_ns())
    for group in range(layout.MAX_GROUPS if is_large else 1):
        page.add_group(str(group), [0, 1], "nccl")
    for number in range(layout.MAX_SERIES if is_large else 1):
        series = page.collective_series(number % layout.MAX_GROUPS, f"op{number}")
        for nanoseconds in (100, 10**12):
            series.record_transfer(nanoseconds, 1)
    if has_ended:
        page.exited(0, time.monotonic_ns())
    used = layout.SERIES_AT + page.words[layout.Header.SERIES] * layout.SERIES_WORDS
    contents = Path(page.path).read_bytes()[: used * layout.WORD]
    page.close()
    os.unlink(page.path)
    return contents


def _write_copies(folder, contents, job_ids, uid, is_running):
    for number, job_id in enumerate(job_ids):
        path = f"{folder}/{uid}-{os.getpid()}-{number}"
        descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o644)
        os.write(descriptor, contents)
        os.ftruncate(descriptor, layout.PAGE_BYTES)
        note = layout.pack_note({"job_id": job_id, "attempt": 0})
        os.pwrite(descriptor, note, layout.RENDEZVOUS.offset * layout.WORD)
        if os.geteuid() == 0:  # Otherwise there is one user, whose oldest job must stay.
            os.fchown(descriptor, uid, uid)
        if is_running:
            fcntl.lockf(descriptor, fcntl.LOCK_EX)
        else:
            os.close(descriptor)
        os.rename(path, path + layout.PAGE_SUFFIX)


def _take_everything(folder):
    scratch = os.path.dirname(folder)
    for uid, kind, count in (
        (50001, "large", 32),
        (50002, "many", MAX_PAGES),
        (50003, "short", 300),
    ):
        contents = _template(scratch, is_large=kind == "large", has_ended=kind == "short")
        job_ids = ["modest", *(f"{kind}-{number}" for number in range(count))]
        _write_copies(folder, contents, job_ids, uid, is_running=kind != "short")
    print("written", flush=True)
    sys.stdin.read()


if __name__ == "__main__":
    _take_everything(sys.argv[1])
