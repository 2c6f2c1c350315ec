"""One job across all its nodes, in full. It is gathered only when somebody asks."""

from __future__ import annotations

from collections.abc import Sequence
from concurrent.futures import wait
from contextlib import closing
from typing import Any, NamedTuple

from gpuvitals.http.client import Client
from gpuvitals.jobs.model import LATENCIES, Breakdown, Job, merged
from gpuvitals.jobs.pages.totals import NOTHING, Totals
from gpuvitals.jobs.peers.checks import conforming, count, optional, seconds
from gpuvitals.jobs.peers.fetcher import Fetcher, PeerError, Question, garbage
from gpuvitals.jobs.peers.model import Problem, gaps
from gpuvitals.jobs.peers.report import Report
from gpuvitals.jobs.sketch import Sketch
from gpuvitals.json_api.job_schema import SCHEMA_PROPERTIES
from gpuvitals.json_api.jobs import job_json, latency_json
from gpuvitals.probe.formats.roster import Node

DEADLINE = 20.0
_RANKS_SCHEMA = SCHEMA_PROPERTIES["jobs"]["items"]["properties"]["ranks"]
_TOO_LATE = Problem("timeout", f"it was not reached within {DEADLINE:g} s", "ask again")


class Detail(NamedTuple):
    ranks: list[dict[str, Any]]
    latencies: dict[str, Totals]
    breakdown: Breakdown
    started_at_unix_ms: int
    ended_at_unix_ms: int | None


def _own_detail(job: Job) -> Detail:
    own = job_json(job)
    breakdown = Breakdown.merge(rank.recent_breakdown for rank in job.ranks)
    started, ended = own["started_at_unix_ms"], own["ended_at_unix_ms"]
    return Detail(own["ranks"], dict(job.latencies), breakdown, started, ended)


def detail_json(job: Job) -> dict[str, Any]:
    detail = _own_detail(job)
    latencies = {
        name: [totals.count, totals.nanoseconds, totals.sketch.to_json()]
        for name, totals in detail.latencies.items()
    }
    breakdown = [part and max(part, 0.0) for part in detail.breakdown]
    return detail._asdict() | {"latencies": latencies, "breakdown": breakdown}


def decode_detail(value: Any, node: Node) -> Detail:
    """Raises ValueError for garbage."""
    try:
        rows = {row["rank"]: row for row in conforming(value["ranks"], _RANKS_SCHEMA)}
        sent = value["latencies"]
        loader, collective, compute = value["breakdown"]
        return Detail(
            [rows[rank] for rank in node.ranks if rank in rows],
            {name: _totals(*sent[name]) for name in LATENCIES if name in sent},
            Breakdown(optional(seconds, loader), optional(seconds, collective), seconds(compute)),
            count(value["started_at_unix_ms"]),
            optional(count, value["ended_at_unix_ms"]),
        )
    except (TypeError, LookupError) as error:
        raise ValueError("it is malformed") from error


def _totals(samples: object, nanoseconds: object, sketch: object) -> Totals:
    return Totals(count(samples), count(nanoseconds), sketch=Sketch.from_json(sketch))


def whole_job(job: Job, client: Client) -> dict[str, Any]:
    """Blocks while it asks every other node."""
    view = job.view
    own = {rank.rank for rank in view.local}
    others = [node for node in view.nodes if own.isdisjoint(node.ranks)]
    question = Question(job.job_id, view.attempt, min(own), view.loopback_network)
    with closing(Fetcher(client)) as fetcher:
        answers, problems = _ask_all(others, question, fetcher)
    document = job_json(job) | _merge([_own_detail(job), *(d for _, d in answers.values())])
    leader = next((node for node in answers if node.ranks[0] < min(own)), None)
    if leader and not view.gatherer:  # It is a sample or two ahead of what this node has heard.
        document["verdict"] = answers[leader][0].verdict.to_json()
    seen = {row["rank"] for row in document["ranks"]}
    missing = gaps(job.world_size, seen, view.nodes, problems, view.rendezvous_error)
    return document | {"missing": [gap.to_json() for gap in missing]}


def _ask_all(
    nodes: Sequence[Node], question: Question, fetcher: Fetcher
) -> tuple[dict[Node, tuple[Report, Detail]], dict[Node, Problem]]:
    def ask(node: Node) -> tuple[Report, Detail] | Problem:
        try:
            report, value = fetcher.ask(node, question, detail=True)
            return report, decode_detail(value.get("detail"), node)
        except PeerError as error:
            return error.problem
        except ValueError as error:
            return garbage(error)

    futures = {node: fetcher.pool.submit(ask, node) for node in nodes}
    done, _ = wait(futures.values(), DEADLINE)
    answers, problems = {}, {}
    for node, future in futures.items():
        outcome = future.result() if future in done else _TOO_LATE
        if isinstance(outcome, Problem):
            problems[node] = outcome
        else:
            answers[node] = outcome
    return answers, problems


def _merge(details: list[Detail]) -> dict[str, Any]:
    latencies = merged(pair for detail in details for pair in detail.latencies.items())
    shares = Breakdown.merge(detail.breakdown for detail in details).shares()
    ends = [detail.ended_at_unix_ms for detail in details if detail.ended_at_unix_ms is not None]
    running = len(ends) < len(details)
    return {
        "running": running,
        "started_at_unix_ms": min(detail.started_at_unix_ms for detail in details),
        "ended_at_unix_ms": None if running else max(ends),
        **{name: latency_json(latencies.get(name, NOTHING)) for name in LATENCIES},
        "breakdown": shares and {name: part and round(part, 4) for name, part in shares.items()},
        "ranks": sorted((row for d in details for row in d.ranks), key=lambda row: row["rank"]),
    }
