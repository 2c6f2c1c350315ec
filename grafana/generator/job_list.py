"""The table of jobs that every dashboard has: the worst first, with their names and owners."""

from collections.abc import Callable

from grafana_foundation_sdk.models import units

from grafana.generator.panels import Column, Panel, table
from grafana.generator.promql import ROWS, anywhere, increase, latest

JOB = "cluster, job_id"
NAMES = "name, scheduler_id, account"
# Each state with its colour, from the least to the most in need of attention.
STATES = {
    "finished": "text",
    "cancelled": "light-purple",
    "healthy": "green",
    "starting": "blue",
    "suspended": "purple",
    "unknown": "yellow",
    "slow": "light-orange",
    "straggler": "orange",
    "failed": "dark-red",
    "hung": "red",
}
STATE_WORDS = dict(enumerate(STATES.items(), start=1))
_ENDS = ("finished", "cancelled", "failed")


def state_number(*scope: str) -> str:
    """The current state of each job in `scope`, as its key in `STATE_WORDS`."""
    return " or ".join(
        f"{number} * (" + anywhere("job_state", *scope, f'state="{state}"') + " == 1)"
        for number, (state, _) in STATE_WORDS.items()
    )


def identities(*scope: str) -> str:
    """One series of value 1 for each job in the time range, with its names and its owner."""
    ranks, info = (latest(anywhere(name, *scope)) for name in ("rank_info", "job_info"))
    owner = f"count by ({JOB}, workload_namespace, user) ({ranks})"
    names = f"topk by ({JOB}) (1, count by ({JOB}, {NAMES}) ({info}))"
    both = f"{owner} * on ({JOB}) group_left ({NAMES}) {names} or on ({JOB}) {owner}"
    nameless = f"group by ({JOB}) ({latest(anywhere('job_start_timestamp_seconds', *scope))})"
    return f"(topk by ({JOB}) (1, {both} or on ({JOB}) {nameless}) > bool 0)"


def jobs_in(select: Callable[..., str]) -> str:
    """Has a series for each job in the time range, also where the rank collector is off."""
    names = ("rank_info", "job_start_timestamp_seconds")
    return " or ".join(latest(select(name)) for name in names)


def job_list(title: str, which: str, among: str) -> Panel:
    """Lists the jobs that have a series in the expression `among`, described as `which`."""
    ended = " or ".join(
        f"{number} * (" + latest(anywhere("job_state", f'state="{state}"')) + " == 1)"
        for number, (state, _) in STATE_WORDS.items()
        if state in _ENDS
    )
    # A job that vanished with no end must not go on reading as healthy or hung.
    state = (
        f"(max by ({JOB}) ({state_number()}) or max by ({JOB}) ({ended})"
        f" or 0 * group by ({JOB}) ({among})) and on ({JOB}) ({among})"
    )
    losing = f"max by ({JOB}) ({anywhere('job_lost_ratio')})"
    worst = f"topk({ROWS}, ({state}) + {losing} / 2 or ({state}))"

    def column(title: str, expr: str, unit: str = units.NoUnit) -> Column:
        return Column(title, f"{expr} and on ({JOB}) {worst}", unit)

    ranks = f"group by ({JOB}, rank) ({latest(anywhere('rank_info'))})"
    lost = increase(anywhere("job_lost_gpu_seconds_total"))
    goodput = latest(anywhere("job_goodput_ratio"))
    return table(
        title,
        f"{which} in the time range, the worst {ROWS} first. A job with no verdict has gone "
        "without an end, or its gathering exporter is not scraped. An id opens its dashboard.",
        f"{JOB}, {NAMES}, workload_namespace, user",
        [
            Column(
                "State",
                f"{identities()} * on ({JOB}) group_left () floor({worst})",
                words={0: ("no verdict", "text"), **STATE_WORDS},
            ),
            column("Losing now", losing, units.PercentUnit),
            column("GPU time lost", f"sum by ({JOB}) ({lost})", units.Seconds),
            column("Goodput", f"min by ({JOB}) ({goodput})", units.PercentUnit),
            column("Ranks", f"count by ({JOB}) ({ranks})"),
        ],
        empty="No job is watched. Start one with: gpuvitals run -- torchrun ...",
        sorted_by=2,
    )
