"""The scrape targets that the jobs on this node name, for Prometheus's HTTP discovery."""

from __future__ import annotations

import asyncio
import ipaddress
from collections.abc import Sequence
from typing import Any

from gpuvitals.http.endpoints import peer_objection, resolve
from gpuvitals.jobs.model import Job
from gpuvitals.probe.rendezvous.addresses import is_loopback
from gpuvitals.util.addresses import parse_address

_LOOKUPS_AT_ONCE = 16
_DEADLINE = 8.0


async def target_groups(
    jobs: Sequence[Job], advertised: str | None, reached_at: str, asker: str
) -> list[dict[str, Any]]:
    """`reached_at` is the address that Prometheus used, and `asker` is where it runs."""
    job_ids: dict[str, list[str]] = {}
    loopback_allowed: dict[str, bool] = {}  # by address that a job supplied
    asker_is_local = ipaddress.ip_address(asker.removeprefix("::ffff:") or "::").is_loopback
    for job in jobs:
        own = {rank.rank for rank in job.view.local}
        enrolled = [node for node in job.view.nodes if not own.isdisjoint(node.ranks)]
        alone = len(enrolled) == len(job.view.nodes)
        others = [node for node in job.view.nodes if own.isdisjoint(node.ranks)]
        # This node is listed under the address that others give for it, so it is scraped only once.
        if enrolled and not alone and not advertised and not is_loopback(enrolled[0].address):
            others.append(enrolled[0])
        else:
            job_ids.setdefault(advertised or reached_at, []).append(job.job_id)
        for node in others:
            job_ids.setdefault(node.address, []).append(job.job_id)
            shared = asker_is_local and node.network == job.view.loopback_network
            loopback_allowed[node.address] = shared or loopback_allowed.get(node.address, False)
    refused = loopback_allowed.keys() - await _permitted(loopback_allowed)
    refused.discard(advertised or reached_at)
    return [
        {"targets": [address], "labels": {"__meta_gpuvitals_job_ids": f",{','.join(ids)},"}}
        for address, ids in sorted(job_ids.items())
        if address not in refused
    ]


async def _permitted(loopback_allowed: dict[str, bool]) -> set[str]:
    """Returns the addresses to which this exporter would itself send a request."""
    permitted = set()
    queue = list(loopback_allowed)

    async def vet() -> None:
        while queue:
            address = queue.pop()
            try:
                found = await resolve(parse_address(address).host)
            except (OSError, ValueError):
                continue
            if found and not any(peer_objection(ip, loopback_allowed[address]) for ip in found):
                permitted.add(address)

    workers = [asyncio.ensure_future(vet()) for _ in range(_LOOKUPS_AT_ONCE)]
    _, late = await asyncio.wait(workers, timeout=_DEADLINE)
    for worker in late:
        worker.cancel()
    return permitted
