"""Finds jobs, and the exporters that have them, through Prometheus's query API."""

from __future__ import annotations

from collections.abc import Iterator
from ipaddress import ip_address
from typing import Any, NamedTuple
from urllib.parse import urlencode

from msgspec import MsgspecError, Struct, convert

from gpuvitals.http.client import Client, FetchError
from gpuvitals.http.endpoints import Endpoint
from gpuvitals.jobs.verdicts.wording import rank_list
from gpuvitals.json_api.owners import OwnerJson, WorkloadJson
from gpuvitals.json_api.report_records import BriefVerdictJson, ListedJobJson
from gpuvitals.reports.timeline import END_STATES
from gpuvitals.util.addresses import Address
from gpuvitals.util.background import in_background
from gpuvitals.util.errors import UsageError
from gpuvitals.util.text import printable
from gpuvitals.workloads.model import WORKLOAD_LABELS

_TIMEOUT = 30.0
_MAX_BYTES = 128 << 20
_OWNER = "workload_namespace, workload_pod, slurm_job_id, user"
# RANGE is how far back to look. A job that has left the metrics keeps its last values.
_QUERIES = {
    "state": "gpuvitals_job_state == 1",
    "last_state": "last_over_time(gpuvitals_job_state[RANGE]) == 1",
    "running": "max by (job_id) (gpuvitals_rank_up) == 1",
    "cause": "gpuvitals_job_cause_info",
    "culprits": "gpuvitals_job_culprit_info",
    "lost": "gpuvitals_job_lost_ratio",
    "start": "min by (job_id) (last_over_time(gpuvitals_job_start_timestamp_seconds[RANGE]))",
    "end": "max by (job_id) (last_over_time(gpuvitals_job_end_timestamp_seconds[RANGE]))",
    "workload": "last_over_time(gpuvitals_job_info[RANGE])",
    "nodes": f"group by (job_id, instance, world_size, {_OWNER})"
    " (last_over_time(gpuvitals_rank_info[RANGE]))",
}


class _Series(Struct):
    metric: dict[str, str]
    value: tuple[float, float]


class ClusterJob(NamedTuple):
    job: ListedJobJson
    exporters: list[str]  # Each is host:port, and the one that made the verdict is first.


class Prometheus:
    def __init__(self, url: str, client: Client) -> None:
        try:
            self._endpoint = Endpoint.parse(url.strip())
        except ValueError as problem:
            raise UsageError(printable(f"--prometheus is not usable: {problem}")) from None
        self._client = client
        self.url = str(self._endpoint)
        self.is_local = _is_loopback(self._endpoint.host)

    def jobs(self, seconds: float) -> list[ClusterJob]:
        """The jobs of the last so many seconds. Raises FetchError."""
        span = f"{max(round(seconds), 1)}s"
        asked = {name: self._ask(query.replace("RANGE", span)) for name, query in _QUERIES.items()}
        by_job: dict[str, dict[str, list[_Series]]] = {}
        try:
            for name, answer in asked.items():
                for series in convert(answer()["data"]["result"], list[_Series], strict=False):
                    rows = by_job.setdefault(series.metric["job_id"], {key: [] for key in asked})
                    rows[name].append(series)
            return [
                ClusterJob(_listed(job_id, rows), list(dict.fromkeys(self._exporters(rows))))
                for job_id, rows in by_job.items()
            ]
        except (MsgspecError, TypeError, LookupError, ValueError, OverflowError):
            message = f"the answer of {self.url} is not that of Prometheus"
            raise FetchError("garbage", message) from None

    def _ask(self, query: str) -> Any:
        path = f"/api/v1/query?{urlencode({'query': query})}"
        return in_background(
            lambda: self._client.get(
                self.url, path, given_by_user=True, timeout=_TIMEOUT, max_bytes=_MAX_BYTES
            )
        ).result

    def _exporters(self, rows: dict[str, list[_Series]]) -> Iterator[str]:
        for series in (*rows["state"], *rows["last_state"], *rows["nodes"]):
            try:
                target = Endpoint.parse(series.metric.get("instance", ""))
            except ValueError:  # It was relabelled to something that is no address.
                continue
            # A target on Prometheus's loopback is on Prometheus's machine.
            is_beside = _is_loopback(target.host) and not self.is_local
            yield str(Address(self._endpoint.host if is_beside else target.host, target.port))


def _listed(job_id: str, rows: dict[str, list[_Series]]) -> ListedJobJson:
    def value(name: str) -> float | None:
        return rows[name][0].value[1] if rows[name] else None

    def milliseconds(name: str) -> int | None:
        return None if (seconds := value(name)) is None else round(seconds * 1e3)

    running = bool(rows["running"])
    states = [row.metric["state"] for row in rows["state"] or rows["last_state"]]
    # Another node takes over when the gatherer leaves, so several can have a last state.
    state = next((s for s in END_STATES if s in states), states[0] if states else "unknown")
    if running and not rows["state"]:
        state = "unknown"
    cause = next((row.metric["cause"] for row in rows["cause"]), None)
    ranks = sorted({int(row.metric["rank"]) for row in rows["culprits"]})
    summary = ": ".join(filter(None, (rank_list(ranks) if ranks else None, cause)))
    labels = rows["nodes"][0].metric if rows["nodes"] else {}
    return ListedJobJson(
        job_id,
        running,
        BriefVerdictJson(state, ranks, cause, summary, value("lost")),
        world_size=int(labels["world_size"]) if "world_size" in labels else None,
        started_at_unix_ms=milliseconds("start"),
        ended_at_unix_ms=None if running else milliseconds("end"),
        workload=_workload(rows["workload"][0].metric) if rows["workload"] else None,
        owner=OwnerJson(
            namespace=labels.get("workload_namespace", ""),
            pod=labels.get("workload_pod", ""),
            slurm_job_id=labels.get("slurm_job_id", ""),
            user=labels.get("user", ""),
        ),
    )


def _workload(labels: dict[str, str]) -> WorkloadJson:
    return WorkloadJson(*(labels.get(name, "") for name in WORKLOAD_LABELS))


def _is_loopback(host: str) -> bool:
    try:
        return ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"
