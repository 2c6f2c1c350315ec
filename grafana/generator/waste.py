"""Who wastes what: idle and lost GPU-hours by team, user and cause.

The figures come from the recording rules in waste.yml, so that a month is quick to add up.
"""

from grafana_foundation_sdk.models import units
from grafana_foundation_sdk.models.dashboard import Dashboard

from grafana.generator.board import Line, board, label_variable
from grafana.generator.job_list import job_list
from grafana.generator.panels import Column, Panel, bars, data_origin, graph, stat, table
from grafana.generator.promql import (
    CLUSTER,
    IDLE_BELOW,
    OWNER,
    ROWS,
    anywhere,
    highest,
    latest,
)

_SCOPE = f'{{{CLUSTER}, team=~"$team"}}'
HELD = f"team_user:gpuvitals_held_gpus:sum{_SCOPE}"
IDLE = f"team_user:gpuvitals_idle_gpus:sum{_SCOPE}"
UNWATCHED = f"team_user:gpuvitals_unwatched_gpus:sum{_SCOPE}"
LOST = f"team_user_cause:gpuvitals_lost_gpus:rate5m{_SCOPE}"

IDLE_MEANS = f"Idle means held, and below {IDLE_BELOW:.0%} utilisation for the last 5 minutes."
LOST_MEANS = "Lost means that a watched job was slowed or hung."
NO_RULES = "No data. Are the recording rules loaded?"
# Grafana divides the time range by this to get the step of `_hours`: 5 minutes for a month.
POINTS = 10_000


def build() -> Dashboard:
    teams = f"team_user:gpuvitals_held_gpus:sum{{{CLUSTER}}}"
    jobs = latest(f"job_id:gpuvitals_team:info{_SCOPE}")
    return board(
        "gpuvitals-waste",
        "Who wastes what",
        "Idle and lost GPU-hours by team, user and cause, and the workloads that are not watched.",
        [label_variable("team", "Team", teams, "team", multi=True)],
        {
            "GPU-hours in the time range": _totals(),
            "Over time": _history(),
            "Now": _workloads(),
            "Training jobs": [[job_list("Jobs", "Jobs of the chosen teams", jobs)]],
        },
    )


def _hours(gpus: str, labels: str = "") -> str:
    """Adds up a number of GPUs over the time range, however often the rules were evaluated."""
    points = f"(sum by ({labels}) ({gpus}))[$__range:$__interval]"
    return f"(sum_over_time({points}) * $__interval_ms / 3600000)"


def _totals() -> list[Line]:
    def total(title: str, description: str, gpus: str) -> Panel:
        return stat(title, description, _hours(gpus)).decimals(1)

    lines = [
        [
            data_origin(latest(anywhere("simulated"))),
            total("Held", "GPU-hours with an owner. Owners share a GPU equally.", HELD),
            total("Idle", f"GPU-hours. {IDLE_MEANS} GPUs in MIG mode are never idle.", IDLE),
            total("Lost", f"GPU-hours. {LOST_MEANS}", LOST),
            total("Unwatched", "GPU-hours with no probe, whose losses are unknown.", UNWATCHED),
        ],
        [_ranking("By team", "team"), _ranking("By user", "team, user")],
        [
            bars(
                "Lost by cause",
                f"GPU-hours. {LOST_MEANS}",
                units.NoUnit,
                "{{cause}}",
                _hours(LOST, "cause"),
            ).decimals(1),
            table(
                "Lost by team, user and cause",
                f"The {ROWS} largest losses. {LOST_MEANS}",
                "team, user, cause",
                [Column("GPU-hours", f"topk({ROWS}, {_hours(LOST, 'team, user, cause')} > 0)")],
                empty="No loss was recorded",
            ).decimals(1),
        ],
    ]
    return [[panel.max_data_points(POINTS) for panel in line] for line in lines]


def _ranking(title: str, labels: str) -> Panel:
    wasted = f'label_replace({IDLE}, "cause", "idle", "", "") or {LOST}'
    worst = f"topk({ROWS}, {_hours(wasted, labels)})"

    def column(title: str, gpus: str) -> Column:
        expr = f"{_hours(gpus, labels)} and {worst}"
        if "user" in labels:
            # Grafana joins the columns on the labels that all have, so no column may lack this one.
            expr = f'label_replace({expr}, "user", "none", "user", "")'
        return Column(title, expr)

    return table(
        title,
        f"GPU-hours, for the {ROWS} that waste most. {IDLE_MEANS} {LOST_MEANS} A pod has no user.",
        labels,
        [
            column("Idle + lost", wasted),
            column("Idle", IDLE),
            column("Lost", LOST),
            column("Held", HELD),
            column("Unwatched", UNWATCHED),
        ],
        empty=NO_RULES,
    ).decimals(1)


def _history() -> list[Line]:
    def by_team(title: str, meaning: str, gpus: str) -> Panel:
        return graph(
            title,
            f"The ten teams that are highest over the time range. {meaning}",
            units.NoUnit,
            {"{{team}}": highest(10, "team", f"sum by (team) ({gpus})")},
            stacked=True,
        )

    return [
        [
            by_team("Idle GPUs", IDLE_MEANS, IDLE),
            by_team("GPUs' worth of time being lost", LOST_MEANS, LOST),
        ]
    ]


def _workloads() -> list[Line]:
    owner = f"cluster, {OWNER}"
    names = f"topk by ({owner}) (1, count by ({owner}, name) ({anywhere('workload_name_info')}))"
    unwatched = (
        f"gpu_owner:gpuvitals_share:ratio{_SCOPE}"
        f" and on (instance, uuid, {owner}) {anywhere('workload_watched')} == 0"
    )

    def listing(title: str, description: str, shares: str, empty: str) -> Panel:
        gpus = f"(sum by (team, {owner}) ({shares}) > 0)"
        named = f"{gpus} * on ({owner}) group_left (name) ({names} > bool 0) or on ({owner}) {gpus}"
        columns = [Column("GPUs", f"topk({ROWS}, {named})")]
        return table(title, description, f"cluster, team, name, {OWNER}", columns, empty=empty)

    return [
        [
            listing(
                "Idle workloads",
                IDLE_MEANS,
                f"gpu_owner:gpuvitals_idle_share:ratio{_SCOPE}",
                "No idle workload was recorded",
            ),
            listing(
                "Unwatched workloads",
                "These have no probe, do not use PyTorch or have not begun to work.",
                unwatched,
                "No unwatched workload was recorded",
            ),
        ]
    ]
