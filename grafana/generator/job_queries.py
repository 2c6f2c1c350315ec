"""Selectors for the job and the ranks that the viewer has chosen."""

from grafana.generator.panels import Panel, graph
from grafana.generator.promql import highest, latest, selector

THE_JOB = 'job_id="$job_id"'
job = selector(THE_JOB)
m = selector(THE_JOB, 'rank=~"$rank"')

RANK = "rank {{rank}}"
LATENESS = f"max by (rank) ({m('rank_lateness_seconds')})"


def or_last(series: str) -> str:
    """The current values while the job runs, and afterwards the last ones in the time range."""
    return f"({series} or ({latest(series)} unless on () {job('rank_up')} == 1))"


def last_seen(expr: str) -> str:
    """When each series was last there, to the minute."""
    return f"max_over_time(timestamp({expr})[$__range:1m])"


def at_the_end(expr: str) -> str:
    """The current series, or for a job that has gone those that it had when it was last seen.

    This is for series whose labels are the news. The last value of each would also bring back a
    culprit that had been cleared, or the state on a node that had stopped gathering the job.
    """
    exported = f"group({job('rank_info')})"
    final = f"{last_seen(expr)} == scalar({last_seen(exported)})"
    return f"({expr} or (({final}) > bool 0 unless on () {exported}))"


LAST_LATENESS = f"max by (rank) ({or_last(m('rank_lateness_seconds'))})"


def rank_graph(title: str, description: str, unit: str, expr: str) -> Panel:
    """A line for each rank, but for no more ranks than the viewer allows."""
    description += " Shows the ranks that are highest over the time range."
    return graph(title, description, unit, {RANK: highest("$top", "rank", expr)})
