"""The lower half of the node dashboard: errors, links and MIG."""

from grafana_foundation_sdk.models import units

from grafana.generator.board import Line
from grafana.generator.node_queries import EACH, HEALTH, HEALTH_NUMBER, m, per_gpu
from grafana.generator.panels import Column, graph, table, timeline
from grafana.generator.promql import OWNER, increase, rate

YES_OR_NO = {0: ("No", "green"), 1: ("Yes", "red")}


def errors() -> list[Line]:
    xid = "gpu, xid, severity, meaning, action"
    remapped = f"max by (gpu, kind) ({m('remapped_rows_total')})"

    def of_xid(name: str) -> str:
        each = f"max by (gpu, xid) ({m(name)})"
        return f"max by ({xid}) ({m('xid_info')}) * on (gpu, xid) group_left () {each}"

    return [
        [
            timeline("Health", "The health state of each GPU.", EACH, HEALTH_NUMBER, HEALTH),
            graph(
                "Health reasons",
                "Why a GPU was degraded or failed, and when.",
                units.NoUnit,
                {EACH + " {{reason}}": f"max by (gpu, reason) ({m('health_reason_info')})"},
                stacked=True,
            ).no_value("No GPU reported a problem"),
        ],
        [
            table(
                "XID errors",
                "Errors that the driver reported, counted since the exporter started.",
                xid,
                [
                    Column(
                        "Last seen",
                        f"1000 * {of_xid('xid_last_timestamp_seconds')}",
                        units.DateTimeFromNow,
                    ),
                    Column("Count", of_xid("xid_errors_total")),
                ],
                empty="No XID error reported",
            )
        ],
        [
            table(
                "Memory errors",
                "ECC errors since the driver was loaded, and rows taken out of use for good. "
                "A pending remap needs a GPU reset; a Yes in a later column needs a new board.",
                "gpu",
                [
                    Column("Uncorrected", per_gpu("ecc_errors_total", 'kind="uncorrected"')),
                    Column("Corrected", per_gpu("ecc_errors_total", 'kind="corrected"')),
                    Column("Rows remapped", f"sum by (gpu) ({remapped})"),
                    Column("Remap pending", per_gpu("row_remap_pending"), words=YES_OR_NO),
                    Column("Remap failed", per_gpu("row_remap_failed"), words=YES_OR_NO),
                    Column("Beyond repair", per_gpu("memory_unrepairable"), words=YES_OR_NO),
                    Column("SRAM over limit", per_gpu("sram_threshold_exceeded"), words=YES_OR_NO),
                ],
                empty="These boards report no ECC",
            )
        ],
    ]


def links() -> list[Line]:
    def traffic(expr: str) -> dict[str, str]:
        return {EACH + " {{direction}}": f"max by (gpu, direction) ({expr})"}

    def in_range(name: str) -> str:
        return f"sum by (gpu) ({increase(m(name))})"

    link_errors = rate(m("nvlink_link_errors_total"))
    link_counts = f"max by (gpu, link, kind) ({m('nvlink_link_errors_total')})"
    link_up = f"min by (gpu, link) ({m('nvlink_link_up')})"
    changes = f"max by (gpu, link) (changes({m('nvlink_link_up')}[$__range]))"
    eventful = f"on (gpu, link) ({changes} > 0 or {link_counts})"
    per_second = units.BytesPerSecondSI
    return [
        [
            graph(
                "PCIe traffic",
                "To and from the host.",
                per_second,
                traffic(m("pcie_throughput_bytes_per_second")),
            ),
            graph(
                "NVLink traffic",
                "Over all links.",
                per_second,
                traffic(rate(m("nvlink_bytes_total"))),
            ),
        ],
        [
            table(
                "Link state",
                "Errors are those of the time range. An idle GPU lowers its PCIe generation.",
                "gpu",
                [
                    Column("PCIe replays", in_range("pcie_replays_total")),
                    Column("PCIe generation", per_gpu("pcie_link_generation")),
                    Column("PCIe lanes", per_gpu("pcie_link_width")),
                    Column("Of lanes", per_gpu("pcie_link_max_width")),
                    Column("NVLinks up", per_gpu("nvlink_links", 'state="up"')),
                    Column("NVLinks down", per_gpu("nvlink_links", 'state="down"')),
                    Column("NVLink errors", in_range("nvlink_errors_total")),
                ],
            )
        ],
        [
            graph(
                "Errors on each NVLink",
                "Each second, on links that have had an error. A sound link corrects a few.",
                units.NoUnit,
                {EACH + " link {{link}} {{kind}}": f"max by (gpu, link, kind) ({link_errors})"},
            ).no_value("No NVLink has had an error"),
            table(
                "NVLinks that changed or had errors",
                "Changes of state are those of the time range, and errors those since a reset.",
                "gpu, link",
                [
                    Column("Down", f"1 - {link_up} and {eventful}", words=YES_OR_NO),
                    Column("Changes", f"{changes} and {eventful}"),
                    Column("Errors", f"sum by (gpu, link) ({link_counts})"),
                ],
                empty="No NVLink changed or had an error",
            ),
        ],
    ]


def mig() -> list[Line]:
    def each(name: str) -> str:
        return f"max by (gpu, gpu_instance) ({m(name)})"

    legend = EACH + " instance {{gpu_instance}}"
    instance = "gpu, gpu_instance"
    profiles = f"max by ({instance}, profile) ({m('mig_info')})"
    # An instance with no owner keeps its row.
    owned = (
        f"max by ({instance}, {OWNER}) ({m('mig_workload_info')}) * on ({instance})"
        f" group_left (profile) {profiles} or on ({instance}) {profiles}"
    )

    def of_instance(name: str) -> str:
        return f"({owned}) * on ({instance}) group_left () {each(name)}"

    return [
        [
            table(
                "MIG instances",
                "Each instance with its owners. Memory is the whole instance's.",
                f"{instance}, profile, {OWNER}",
                [
                    Column("Memory used", of_instance("mig_memory_used_bytes"), units.BytesIEC),
                    Column("Of", of_instance("mig_memory_total_bytes"), units.BytesIEC),
                ],
                empty="No MIG instance",
            )
        ],
        [
            graph(
                "MIG memory used",
                "Share of each instance's memory in use. Power and temperature are the board's.",
                units.PercentUnit,
                {legend: f"{each('mig_memory_used_bytes')} / {each('mig_memory_total_bytes')}"},
            ).no_value("No MIG instance"),
            graph(
                "MIG SM activity",
                "Share of each instance's SMs at work. Needs Hopper or later.",
                units.PercentUnit,
                {legend: each("mig_sm_active_ratio")},
            ).no_value("No MIG activity reported"),
        ],
    ]
