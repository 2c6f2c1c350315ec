"""One job across all its nodes, in full. It is gathered only when somebody asks."""

from collections.abc import Sequence
from concurrent.futures import wait
from contextlib import closing
from typing import Any

from msgspec import MsgspecError, Struct, convert
from msgspec.structs import asdict, replace

from gpuvitals.http.client import Client
from gpuvitals.jobs.model import LATENCIES, Breakdown, Job, merged
from gpuvitals.jobs.pages.totals import Totals
from gpuvitals.jobs.peers.fetcher import Fetcher, PeerError, Question, garbage
from gpuvitals.jobs.peers.model import Problem, gaps
from gpuvitals.jobs.peers.report import Report
from gpuvitals.jobs.sketch import Sketch
from gpuvitals.jobs.verdicts.state import Count, Seconds
from gpuvitals.json_api.job_records import GapJson, JobJson, LossJson, RankJson
from gpuvitals.json_api.jobs import (
    breakdown_record,
    efficiency_records,
    job_record,
    latency_records,
    verdict_record,
)
from gpuvitals.json_api.owners import workload_record
from gpuvitals.json_api.records import copy_as
from gpuvitals.probe.formats.roster import Node
from gpuvitals.util.text import printable

DEADLINE = 20.0
_MAX_ITEMS = 512
_TOO_LATE = Problem("timeout", f"it was not reached within {DEADLINE:g} s", "ask again")


class Detail(Struct):
    """What one node adds to the whole job. It is the `detail` of /peer."""

    started_at_unix_ms: Count
    ended_at_unix_ms: Count | None = None
    ranks: Sequence[RankJson] = ()
    # Each latency is its samples, their nanoseconds and their sketch.
    latencies: dict[str, Any] = {}
    breakdown: tuple[Seconds | None, Seconds | None, Seconds] = (None, None, 0.0)

    def totals(self) -> list[tuple[str, Totals]]:
        """The latencies that this release knows. Raises ValueError for an invalid one."""
        known = {name: self.latencies[name] for name in LATENCIES if name in self.latencies}
        rows = convert(known, dict[str, tuple[Count, Count, Any]])
        return [
            (name, Totals(samples, nanoseconds, sketch=Sketch.from_json(sketch)))
            for name, (samples, nanoseconds, sketch) in rows.items()
        ]


def detail_for_peer(job: Job) -> Detail:
    own = job_record(job)
    latencies = {
        name: [totals.count, totals.nanoseconds, totals.sketch.to_json()]
        for name, totals in job.latencies.items()
    }
    parts = Breakdown.merge(rank.recent_breakdown for rank in job.ranks)
    breakdown: Any = tuple(part and max(part, 0.0) for part in parts)
    return Detail(own.started_at_unix_ms, own.ended_at_unix_ms, own.ranks, latencies, breakdown)


def decode_detail(value: object, node: Node) -> Detail:
    """Checks a peer's detail and keeps only the node's own ranks. Raises ValueError."""
    try:
        detail = convert(value, Detail)
        detail.totals()
    except MsgspecError as error:  # In older versions of msgspec, it is no ValueError.
        raise ValueError(str(error)) from error
    rows = {row.rank: row for row in _cleaned(detail.ranks)}
    return replace(detail, ranks=[rows[rank] for rank in node.ranks if rank in rows])


def _cleaned(value: Any) -> Any:
    """A copy with printable text. Raises ValueError for a list or a number that is too large."""
    if isinstance(value, Struct):
        return type(value)(**{key: _cleaned(item) for key, item in asdict(value).items()})
    if isinstance(value, list):
        if len(value) > _MAX_ITEMS:
            raise ValueError("a list is too long")
        return [_cleaned(item) for item in value]
    if isinstance(value, int | float) and not abs(value) < 2**63:
        raise ValueError("a number is impossible")
    return printable(value) if isinstance(value, str) else value


def whole_job(job: Job, client: Client) -> JobJson:
    """Blocks while it asks every other node."""
    view = job.view
    own = {rank.rank for rank in view.local}
    others = [node for node in view.nodes if own.isdisjoint(node.ranks)]
    question = Question(job.job_id, view.attempt, min(own), view.loopback_network)
    with closing(Fetcher(client)) as fetcher:
        answers, problems = _ask_all(others, question, fetcher)
    details = [detail_for_peer(job), *(detail for _, detail in answers.values())]
    # The node with the lowest rank is a sample or two ahead of what this node has heard from it.
    leader = next((node for node in answers if node.ranks[0] < min(own)), None)
    verdict = answers[leader][0].verdict if leader and not view.gatherer else view.verdict
    ranks = sorted((row for detail in details for row in detail.ranks), key=lambda row: row.rank)
    seen = {row.rank for row in ranks}
    missing = gaps(job.world_size, seen, view.nodes, problems, view.rendezvous_error)
    ends = [detail.ended_at_unix_ms for detail in details if detail.ended_at_unix_ms is not None]
    running = len(ends) < len(details)
    return JobJson(
        job_id=job.job_id,
        workload=workload_record(job.workload),
        world_size=job.world_size,
        running=running,
        started_at_unix_ms=min(detail.started_at_unix_ms for detail in details),
        ended_at_unix_ms=None if running else max(ends),
        verdict=verdict_record(verdict),
        missing=[copy_as(GapJson, gap) for gap in missing],
        breakdown=breakdown_record(Breakdown.merge(Breakdown(*d.breakdown) for d in details)),
        ranks=ranks,
        losses=[copy_as(LossJson, loss) for loss in view.losses],
        **efficiency_records(view.efficiency),
        **latency_records(merged(pair for detail in details for pair in detail.totals())),
    )


def _ask_all(
    nodes: Sequence[Node], question: Question, fetcher: Fetcher
) -> tuple[dict[Node, tuple[Report, Detail]], dict[Node, Problem]]:
    def ask(node: Node) -> tuple[Report, Detail]:
        report, value = fetcher.ask(node, question, detail=True)
        return report, decode_detail(value.get("detail"), node)

    futures = {fetcher.pool.submit(ask, node): node for node in nodes}
    done, late = wait(futures, DEADLINE)
    answers, problems = {}, {futures[future]: _TOO_LATE for future in late}
    for future, node in futures.items():
        try:
            if future in done:
                answers[node] = future.result()
        except (PeerError, ValueError) as error:
            problems[node] = error.problem if isinstance(error, PeerError) else garbage(error)
    return answers, problems
