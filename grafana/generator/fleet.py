"""Fleet: what is down, how much is used and what is idle.

Every graph is an aggregate and every table of GPUs is capped, so the fleet's size does not matter.
"""

from grafana_foundation_sdk.models import units
from grafana_foundation_sdk.models.dashboard import Dashboard

from grafana.generator.board import Line, board, label_variable
from grafana.generator.job_list import job_list, jobs_in
from grafana.generator.node_hardware import health_number
from grafana.generator.node_queries import HEALTH
from grafana.generator.panels import UP_OR_DOWN, Column, data_origin, graph, stat, table
from grafana.generator.promql import (
    CLUSTER,
    IDLE_BELOW,
    OWNER,
    ROWS,
    anywhere,
    highest,
    selector,
)

INDEX = "cluster, instance, gpu"
# When a GPU leaves the driver's list, the next one takes its index, and both are exported.
GPU = f"{INDEX}, uuid"

m = selector('instance=~"$nodes"')

# Found by name, and also by having answered, whatever the scrape job is called.
EXPORTER_UP = (
    f'max by (cluster, instance) (up{{{CLUSTER}, job=~".*gpuvitals.*", instance=~"$nodes"}}'
    f' or (up{{{CLUSTER}, instance=~"$nodes"}}'
    f" and on (cluster, job, instance) last_over_time({m('build_info')}[$__range])))"
)
KNOWN = f"max by ({GPU}) ({m('gpu_info')})"
NVML_UP = f"max by ({GPU}) (" + m("source_up", 'source="nvml"') + ")"
UTILIZATION = f"max by ({GPU}) ({m('utilization_ratio')})"
USED = f"max by ({GPU}) ({m('memory_used_bytes')})"
TOTAL = f"max by ({GPU}) ({m('memory_total_bytes')})"
POWER = f"max by ({GPU}) ({m('power_watts')})"
TEMPERATURE = f"max by ({GPU}) ({m('temperature_celsius')})"
OWNERS = f"max by ({GPU}, {OWNER}) ({m('workload_info')})"
RECENT_PEAK = (
    f"(max by ({GPU}) (max_over_time({m('utilization_max_ratio')}[15m]))"
    f" and on ({GPU}) {UTILIZATION})"
)
IDLE = f"({RECENT_PEAK} < bool {IDLE_BELOW})"


def build() -> Dashboard:
    return board(
        "gpuvitals-fleet",
        "Fleet",
        "What is down, how much is used and what is idle, over every node.",
        [label_variable("nodes", "Nodes", anywhere("build_info"), "instance", multi=True)],
        {
            "What is down": _faults(),
            "How much is used": _usage(),
            "What is idle": _idleness(),
            "Training jobs": [[job_list("Jobs", "Jobs on the chosen nodes", jobs_in(m))]],
        },
    )


def _faults() -> list[Line]:
    unwell = m("health_state", 'state!="ok"')
    failed = f"max by ({GPU}) (" + m("health_state", 'state="failed"') + ")"
    reasons = f"{m('health_reason_info')} * on ({GPU}) group_left () (1 + {failed})"
    last_xid = f"max by ({INDEX}, xid) ({m('xid_last_timestamp_seconds')})"
    xid_info = f"max by ({INDEX}, xid, severity, meaning) ({m('xid_info')})"
    return [
        [
            data_origin(m("simulated")),
            stat("GPUs", "GPUs known to the exporters, working or not.", f"count({KNOWN})"),
            stat(
                "Exporters down",
                "Exporters that Prometheus cannot scrape. Their GPUs are in no other figure here.",
                f"sum({EXPORTER_UP} == bool 0)",
                red_from=1,
            ),
            stat(
                "Drivers down",
                "Nodes on which the driver is missing, mismatched or hung. A pause does not count.",
                f"sum(max by (cluster, instance) ({m('driver_up')}) == bool 0)",
                red_from=1,
            ),
            stat(
                "GPUs down",
                "GPUs that are lost or do not answer.",
                f"sum({NVML_UP} == bool 0)",
                red_from=1,
            ),
            stat(
                "GPUs degraded or failed",
                "GPUs whose health is not ok. The table below gives the reasons.",
                f"sum(max by ({GPU}) ({unwell}))",
                red_from=1,
            ),
        ],
        [
            table(
                "GPUs that need attention",
                f"Each reason for which a GPU is degraded or failed, up to {ROWS} rows.",
                f"{INDEX}, reason",
                [
                    Column(
                        "Health",
                        f"topk({ROWS}, max by ({INDEX}, reason) ({reasons}))",
                        words={1: ("Degraded", "orange"), 2: ("Failed", "red")},
                    )
                ],
                empty="No GPU reports a problem",
            ),
            table(
                "Latest XID errors",
                f"The {ROWS} most recent driver errors, one row per GPU and code.",
                f"{INDEX}, xid, severity, meaning",
                [
                    Column(
                        "Last seen",
                        f"topk({ROWS}, 1000 * {xid_info} * on ({INDEX}, xid) group_left ()"
                        f" {last_xid})",
                        units.DateTimeFromNow,
                    )
                ],
                empty="No XID error reported",
            ),
        ],
        [_node_faults()],
        [_nodes().height(10)],
    ]


def _node_faults():
    fault = "cluster, instance, component, reason"

    def of_state(state: str) -> str:
        return (
            f"max by ({fault}) ("
            + m("node_fault_info", 'component!~"GPU .*"', f'state="{state}"')
            + ")"
        )

    return table(
        "Nodes that need attention",
        f"Missing GPUs and faults of NVSwitches, PCIe links and RDMA ports, up to {ROWS} rows.",
        fault,
        [
            Column(
                "Health",
                f"topk({ROWS}, 2 * {of_state('failed')} or {of_state('degraded')})",
                words=HEALTH,
            )
        ],
        empty="No node reports a problem",
    )


def _nodes():
    return table(
        "Nodes",
        "One row per exporter, those that are down first. A node's name opens its dashboard.",
        "cluster, instance",
        [
            Column("Exporter", EXPORTER_UP, words=UP_OR_DOWN),
            Column("Health", health_number(m), words=HEALTH),
            Column("Driver", f"max by (cluster, instance) ({m('driver_up')})", words=UP_OR_DOWN),
            Column("GPUs", f"count by (cluster, instance) ({KNOWN})"),
            Column("GPUs down", f"sum by (cluster, instance) ({NVML_UP} == bool 0)"),
            Column("Utilisation", f"avg by (cluster, instance) ({UTILIZATION})", units.PercentUnit),
            Column(
                "Memory used",
                f"sum by (cluster, instance) ({USED}) / sum by (cluster, instance) ({TOTAL})",
                units.PercentUnit,
            ),
            Column("Power", f"sum by (cluster, instance) ({POWER})", units.Watt),
            Column("Hottest GPU", f"max by (cluster, instance) ({TEMPERATURE})", units.Celsius),
        ],
        ascending=True,
    )


def _usage() -> list[Line]:
    slowed = m("throttle_active", 'reason=~"power_cap|sw_thermal|hw_.*"')
    return [
        [
            graph(
                "Utilisation",
                "Share of the time in which a kernel ran. A GPU that waits in a collective counts "
                "as busy, so see the tensor cores too. GPUs in MIG mode report no utilisation.",
                units.PercentUnit,
                {
                    "mean": f"avg({UTILIZATION})",
                    "lowest tenth": f"quantile(0.1, {UTILIZATION})",
                    "tensor cores, mean": f"avg({m('tensor_active_ratio')})",
                },
            ),
            graph(
                "Memory",
                "GPU memory in use and installed, summed over all GPUs.",
                units.BytesIEC,
                {"used": f"sum({USED})", "installed": f"sum({TOTAL})"},
            ),
            graph(
                "Power",
                "Power drawn by all boards, and the sum of their limits.",
                units.Watt,
                {
                    "drawn": f"sum({POWER})",
                    "limit": f"sum(max by ({GPU}) ({m('power_limit_watts')}))",
                },
            ),
        ],
        [
            graph(
                "Hottest GPUs",
                "The ten GPUs with the highest mean temperature over the time range.",
                units.Celsius,
                {"{{instance}} GPU {{gpu}}": highest(10, GPU, TEMPERATURE)},
            ),
            graph(
                "Throttled GPUs",
                "How many GPUs are held back, by reason. A power cap is normal under load.",
                units.NoUnit,
                {"{{reason}}": f"sum by (reason) (max by ({GPU}, reason) ({slowed}))"},
            ),
            graph(
                "Energy",
                "Energy used by all boards in the hour before each point.",
                units.WattHour,
                {"per hour": f"sum(increase({m('energy_joules_total')}[1h])) / 3600"},
            ),
        ],
    ]


def _idleness() -> list[Line]:
    rule = f"Idle means below {IDLE_BELOW:.0%} utilisation for the last 15 minutes."
    owned_idle = f"{OWNERS} * on ({GPU}) group_left () {IDLE}"
    return [
        [
            graph(
                "Busy and idle GPUs",
                f"{rule} An owner is a pod, a Slurm job or a user's process.",
                units.NoUnit,
                {
                    "busy": f"sum(1 - {IDLE})",
                    "idle, with an owner": f"sum({IDLE} and on ({GPU}) {OWNERS})",
                    "idle, free": f"sum({IDLE}) - (sum({IDLE} and on ({GPU}) {OWNERS})"
                    " or vector(0))",
                },
                stacked=True,
            ),
            table(
                "Idle GPUs by owner",
                f"Who holds GPUs without using them. {rule} A shared GPU counts for each owner.",
                OWNER,
                [Column("Idle GPUs", f"topk({ROWS}, sum by ({OWNER}) ({owned_idle}) > 0)")],
                empty="No owner holds an idle GPU",
            ),
        ]
    ]
