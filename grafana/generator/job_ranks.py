"""The lower half of the job dashboard: each rank's progress, place and memory."""

from grafana_foundation_sdk.models import units

from grafana.generator.board import Line
from grafana.generator.job_queries import LATENESS, RANK, job, m, rank_graph
from grafana.generator.panels import UP_OR_DOWN, Column, bars, graph, table
from grafana.generator.promql import OWNER, rate


def progress() -> list[Line]:
    enqueued = ("rank_collective_sequence", 'stage="enqueued"')
    behind = (
        f"max by (group) ({job(*enqueued)})"
        f" - on (group) group_right () max by (group, rank) ({m(*enqueued)})"
    )
    return [
        [
            rank_graph(
                "Time since progress",
                "Grows without end on every rank of a hung job.",
                units.Seconds,
                f"max by (rank) ({m('rank_progress_age_seconds')})",
            ),
            bars(
                "Collectives behind",
                "How far each rank is behind the first of its group. In a hang the culprit is "
                "furthest behind. While the job runs, this only shows when nodes were scraped.",
                units.NoUnit,
                RANK,
                f"topk($top, max by (rank) ({behind}))",
            ),
            graph(
                "Bus bandwidth",
                "Median over the ranks, by operation. A late rank lowers it for all that wait.",
                units.BytesPerSecondSI,
                {"{{op}}": f"quantile by (op) (0.5, {m('rank_bus_bandwidth_bytes_per_second')})"},
            ),
        ]
    ]


def resources() -> list[Line]:
    where = f"rank, instance, gpu, {OWNER}"
    ranks = f"max by ({where}, uuid) ({m('rank_info')})"
    # Ranks that ended come first, then the latest.
    up = f"max by (rank) ({m('rank_up')})"
    shown = f"topk($top, 1e6 * (1 - {up}) + ({LATENESS} or 0 * {up}))"

    def of_rank(expr: str, on: str) -> str:
        joined = f"{ranks} * on ({on}) group_left () max by ({on}) ({expr})"
        return f"max by ({where}) ({joined}) and on (rank) {shown}"

    gpu = "instance, uuid"
    unwell = 'gpuvitals_health_state{state!="ok"}'
    return [
        [
            table(
                "Ranks",
                "Where each rank runs, and the state of its GPU. Shows ranks that ended, then "
                "the latest. A node's name opens its dashboard.",
                where,
                [
                    Column("Process", of_rank(m("rank_up"), "rank"), words=UP_OR_DOWN),
                    Column("Out of memory", of_rank(m("rank_out_of_memory_total"), "rank")),
                    Column(
                        "GPU health",
                        of_rank(unwell, gpu),
                        words={0: ("OK", "green"), 1: ("Not OK", "red")},
                    ),
                    Column(
                        "Utilisation",
                        of_rank("gpuvitals_utilization_ratio", gpu),
                        units.PercentUnit,
                    ),
                    Column(
                        "Temperature", of_rank("gpuvitals_temperature_celsius", gpu), units.Celsius
                    ),
                ],
                ascending=True,
            ).height(10)
        ],
        [
            rank_graph(
                "Allocated by torch",
                "Memory that holds tensors.",
                units.BytesIEC,
                f"max by (rank) ({m('rank_torch_memory_allocated_bytes')})",
            ),
            rank_graph(
                "Reserved by torch",
                "Memory that torch's allocator holds, with its cache.",
                units.BytesIEC,
                f"max by (rank) ({m('rank_torch_memory_reserved_bytes')})",
            ),
        ],
        [
            rank_graph(
                "Garbage collection",
                "The share of time for which Python's garbage collector pauses the rank.",
                units.PercentUnit,
                f"max by (rank) ({rate(m('rank_gc_seconds_total'))})",
            ).axis_soft_max(0.01),
            rank_graph(
                "Cost of the probe",
                "The probe's own estimate of the share of time that it takes.",
                units.PercentUnit,
                f"max by (rank) ({rate(m('rank_probe_overhead_seconds_total'))})",
            ).axis_soft_max(0.01),
        ],
    ]
