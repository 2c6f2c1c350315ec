"""Selectors for the job and the ranks that the viewer has chosen."""

from grafana.generator.panels import Panel, graph
from grafana.generator.promql import highest, latest, selector

THE_JOB = 'job_id="$job_id"'
job = selector(THE_JOB)
m = selector(THE_JOB, 'rank=~"$rank"')

RUNNING = f"{job('rank_up')} == 1"
RANK = "rank {{rank}}"
LATENESS = f"max by (rank) ({m('rank_lateness_seconds')})"


def or_last(series: str) -> str:
    """The current values while the job runs, and afterwards the last ones in the time range."""
    return f"({series} or ({latest(series)} unless on () {RUNNING}))"


def last_seen(expr: str) -> str:
    """When each series was last there, to the minute."""
    return f"max_over_time(timestamp({expr})[$__range:1m])"


def at_the_end(expr: str) -> str:
    """The current series, or for a job that has gone those of its last verdict.

    This is for series whose labels are the news. The last value of each would also bring back a
    culprit that had been cleared, or the state on a node that had stopped gathering the job.
    """
    judged = f"group({job('job_state')})"
    final = f"({last_seen(expr)} == scalar({last_seen(judged)})) > bool 0"
    return f"({expr} or ({final} unless on () ({judged} or {RUNNING})))"


LAST_LATENESS = f"max by (rank) ({or_last(m('rank_lateness_seconds'))})"


def rank_graph(title: str, description: str, unit: str, expr: str) -> Panel:
    """A line for each rank, but for no more ranks than the viewer allows."""
    description += " Shows the ranks that are highest over the time range."
    return graph(title, description, unit, {RANK: highest("$top", "rank", expr)})
