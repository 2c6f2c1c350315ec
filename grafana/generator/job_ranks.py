"""The lower half of the job dashboard: each rank's progress, place and memory."""

from grafana_foundation_sdk.models import units

from grafana.generator.board import Line
from grafana.generator.job_queries import (
    LAST_LATENESS,
    RANK,
    RUNNING,
    job,
    last_seen,
    m,
    or_last,
    rank_graph,
)
from grafana.generator.panels import UP_OR_DOWN, Column, bars, graph, table
from grafana.generator.promql import OWNER, anywhere, rate


def progress() -> list[Line]:
    enqueued = ("rank_collective_sequence", 'stage="enqueued"')
    behind = (
        f"max by (group) ({or_last(job(*enqueued))})"
        f" - on (group) group_right () max by (group, rank) ({or_last(m(*enqueued))})"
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
    last_place = f"topk by (rank) (1, {last_seen(ranks)}) > bool 0"
    last_ranks = f"({ranks} or on (rank) ({last_place} unless on () {RUNNING}))"
    # Ranks that ended come first, then the latest.
    up = f"max by (rank) ({or_last(m('rank_up'))})"
    shown = f"topk($top, 1e6 * (1 - {up}) + ({LAST_LATENESS} or 0 * {up}))"

    def of_rank(name: str) -> str:
        return column(last_ranks, or_last(m(name)), "rank")

    def of_gpu(name: str, *matchers: str) -> str:
        """These are left out once the job has gone, because the GPU may have another by then."""
        return column(ranks, anywhere(name, *matchers), "instance, uuid")

    def column(rows: str, expr: str, on: str) -> str:
        joined = f"{rows} * on ({on}) group_left () max by ({on}) ({expr})"
        return f"max by ({where}) ({joined}) and on (rank) {shown}"

    return [
        [
            table(
                "Ranks",
                "Where each rank runs, and the state of its GPU now. Shows ranks that ended, then "
                "the latest. A node's name opens its dashboard.",
                where,
                [
                    Column("Process", of_rank("rank_up"), words=UP_OR_DOWN),
                    Column("Out of memory", of_rank("rank_out_of_memory_total")),
                    Column(
                        "GPU health",
                        of_gpu("health_state", 'state!="ok"'),
                        words={0: ("OK", "green"), 1: ("Not OK", "red")},
                    ),
                    Column(
                        "Utilisation",
                        of_gpu("utilization_ratio"),
                        units.PercentUnit,
                    ),
                    Column("Temperature", of_gpu("temperature_celsius"), units.Celsius),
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
                "Allocator retries",
                "Times a second that torch's allocator ran short, freed its cache and tried again.",
                units.NoUnit,
                f"max by (rank) ({rate(m('rank_allocator_retries_total'))})",
            ),
            rank_graph(
                "Cost of the probe",
                "The probe's own estimate of the share of time that it takes.",
                units.PercentUnit,
                f"max by (rank) ({rate(m('rank_probe_overhead_seconds_total'))})",
            ).axis_soft_max(0.01),
        ],
    ]
