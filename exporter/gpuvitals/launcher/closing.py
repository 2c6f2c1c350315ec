"""Reads the final state of the jobs that `run` started."""

from __future__ import annotations

import dataclasses
import logging
import math
import time
from contextlib import closing, suppress

from msgspec import structs

from gpuvitals.jobs.model import Job
from gpuvitals.jobs.monitor import JobMonitor
from gpuvitals.launcher.command import interrupted_within
from gpuvitals.settings import Settings
from gpuvitals.util.addresses import Address
from gpuvitals.workloads.model import NOBODY

# Other nodes need a few samples to read how this one's ranks ended, and we to read theirs.
LINGER = 3.0


def closing_jobs(settings: Settings, folder: str, run_id: str, may_linger: bool) -> list[Job]:
    """This run's jobs, with their whole life as the window. Also removes pages past retention."""
    logging.disable()  # Bad pages are for an exporter to report.
    whole_life = dataclasses.replace(
        settings, page_dir=folder, latency_window=math.inf, keeps_state=True
    )
    with closing(JobMonitor(whole_life, lambda _: NOBODY)) as monitor:
        monitor.sample(())  # The next one removes what this one retires.
        deadline = time.monotonic() + LINGER
        while True:
            jobs = [job for job in monitor.sample(()).jobs if _was_started_by(job, run_id)]
            has_peers = any(len(job.ranks) < job.world_size for job in jobs)
            if not (may_linger and has_peers) or time.monotonic() > deadline:
                return [_with_the_exporters_verdict(job, settings) for job in jobs]
            if interrupted_within(0.5):
                return jobs


def _with_the_exporters_verdict(job: Job, settings: Settings) -> Job:
    """This node's exporter has heard from nodes that left before we could ask them."""
    if job.view.verdict.state != "failed" or not job.view.missing:
        return job
    from gpuvitals.http.client import Client, FetchError

    address = local_exporter(settings)
    client = Client(settings.client_config_file, settings.peers_allow)
    with suppress(FetchError, LookupError, TypeError):  # There is none, or it lacks the job.
        shown = client.get_from_peer(address, "/json", allow_loopback=True, timeout=2)
        theirs = {each["job_id"]: each["verdict"] for each in shown["jobs"]}[job.job_id]
        if theirs["state"] == "failed" and theirs["ranks"]:
            verdict = structs.replace(job.view.verdict, summary=str(theirs["summary"]))
            return dataclasses.replace(job, view=dataclasses.replace(job.view, verdict=verdict))
    return job


def local_exporter(settings: Settings) -> str:
    host, port = settings.listen_addresses[0]
    return str(Address("127.0.0.1" if host in ("", "0.0.0.0", "::") else host, port))


def _was_started_by(job: Job, run_id: str) -> bool:
    return any(rank.run_id == run_id for rank in job.ranks)
