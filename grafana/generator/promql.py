"""PromQL that several dashboards share."""

from collections.abc import Callable

OWNER = "workload_namespace, workload_pod, slurm_job_id, user"
IDLE_BELOW = 0.05
ROWS = 200
# The variable's "All" is ".*", which also matches a series that has no such label.
CLUSTER = 'cluster=~"$cluster"'


def selector(*scope: str) -> Callable[..., str]:
    """Returns a function that selects a gpuvitals metric in the chosen clusters and `scope`."""

    def select(name: str, *matchers: str) -> str:
        return f"gpuvitals_{name}{{{', '.join((CLUSTER, *scope, *matchers))}}}"

    return select


anywhere = selector()


def latest(series: str) -> str:
    """The last value of each series in the time range, also of one that has ended."""
    return f"last_over_time({series}[$__range])"


def rate(series: str) -> str:
    return f"rate({series}[$__rate_interval])"


def increase(series: str) -> str:
    """Events in the dashboard's time range."""
    return f"round(increase({series}[$__range]))"


def highest(limit: int | str, labels: str, expr: str) -> str:
    """Keeps the series that are highest on average over the time range.

    A plain topk chooses anew at each step, so a graph of it can still draw every series.
    """
    mean = f"avg_over_time(({expr})[$__range:$__interval] @ end())"
    return f"({expr}) and on ({labels}) topk({limit}, max by ({labels}) ({mean}))"
