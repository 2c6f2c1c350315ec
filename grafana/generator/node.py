"""Node and GPU: everything about the GPUs of one node."""

from grafana_foundation_sdk.models import units
from grafana_foundation_sdk.models.dashboard import Dashboard

from grafana.generator.board import Line, board, label_variable
from grafana.generator.job_list import job_list, jobs_in
from grafana.generator.node_hardware import network, node_health, node_summary
from grafana.generator.node_health import errors, links, mig
from grafana.generator.node_queries import EACH, HEALTH, HEALTH_NUMBER, m, node, per_board, per_gpu
from grafana.generator.panels import (
    NODE_UID,
    UP_OR_DOWN,
    Column,
    data_origin,
    graph,
    stat,
    table,
)
from grafana.generator.promql import OWNER, anywhere, highest, rate


def build() -> Dashboard:
    return board(
        NODE_UID,
        "Node and GPU",
        "Memory, activity, power, thermals, errors and processes of one node's GPUs.",
        [
            label_variable("node", "Node", anywhere("build_info"), "instance"),
            label_variable("gpu", "GPU", node("gpu_info"), "gpu", multi=True),
        ],
        {
            "Overview": _overview(),
            "Memory and processes": _memory(),
            "Training jobs": [[job_list("Jobs", "Jobs on this node", jobs_in(node))]],
            "Activity": _activity(),
            "Power and thermals": _power(),
            "Health and errors": errors(),
            "Links": links(),
            "The node": node_health(),
            "Network": network(),
            "MIG": mig(),
        },
    )


def _overview() -> list[Line]:
    def of_each(expr: str) -> str:
        return f"max by (gpu, name, uuid) ({m('gpu_info')}) * on (gpu, uuid) group_left () ({expr})"

    sampled = node("last_sample_timestamp_seconds")
    return [
        [
            data_origin(node("simulated")),
            stat(
                "Driver",
                "Whether NVML answers. If not, `gpuvitals doctor` on the node gives the remedy.",
                f"max({node('driver_up')})",
                words=UP_OR_DOWN,
            ),
            stat(
                "Sample age",
                "How old the readings were when scraped. Includes any clock error of the node.",
                f"max(timestamp({sampled}) - {sampled})",
                units.Seconds,
                red_from=60,
            ),
            stat(
                "Utilisation",
                "Mean over the chosen GPUs.",
                f"avg({per_gpu('utilization_ratio')})",
                units.PercentUnit,
            ),
            stat("Power", "Sum of the chosen GPUs.", f"sum({per_gpu('power_watts')})", units.Watt),
            stat(
                "Hottest GPU",
                "The highest die temperature among the chosen GPUs.",
                f"max({m('temperature_celsius')})",
                units.Celsius,
            ),
        ],
        node_summary(),
        [
            table(
                "GPUs",
                "Each GPU now. One that is down keeps its row and loses its readings.",
                "gpu, name, uuid",
                [
                    Column("Health", of_each(HEALTH_NUMBER), words=HEALTH),
                    Column(
                        "NVML", of_each(per_board("source_up", 'source="nvml"')), words=UP_OR_DOWN
                    ),
                    Column(
                        "Utilisation", of_each(per_board("utilization_ratio")), units.PercentUnit
                    ),
                    Column("NVML used", of_each(per_board("memory_used_bytes")), units.BytesIEC),
                    Column(
                        "CUDA free", of_each(per_board("cuda_memory_free_bytes")), units.BytesIEC
                    ),
                    Column("Power", of_each(per_board("power_watts")), units.Watt),
                    Column("Temperature", of_each(per_board("temperature_celsius")), units.Celsius),
                ],
                empty="No GPU is visible on this node",
            ).height(10)
        ],
    ]


def _memory() -> list[Line]:
    process = f"gpu, pid, {OWNER}"
    owners = f"max by (gpu, uuid, {OWNER}) ({m('workload_info')})"

    why = m("source_unavailable_info")
    faults = f"2 * {why} and on (gpu, uuid, source) {m('source_up')} == 0"
    missing = f"max by (gpu, source, reason) ({faults} or {why})"

    def of_owner(expr: str) -> str:
        return f"max by (gpu, {OWNER}) ({owners} * on (gpu, uuid) group_left () {expr})"

    return [
        [
            graph(
                "NVML memory used",
                "Memory allocated on each GPU, without what the driver reserves.",
                units.BytesIEC,
                {EACH: per_gpu("memory_used_bytes")},
            ),
            graph(
                "CUDA free and NVML free",
                "CUDA free is what a program can still allocate. Reading it takes a context, so by "
                "default it is there only for idle GPUs and those of a watched job.",
                units.BytesIEC,
                {
                    f"{EACH} CUDA": per_gpu("cuda_memory_free_bytes"),
                    f"{EACH} NVML": per_gpu("memory_free_bytes"),
                },
            ),
            table(
                "Missing readings",
                "Why NVML or CUDA gives no reading. A skip is on purpose, to spare the GPU's user.",
                "gpu, source, reason",
                [Column("Kind", missing, words={1: ("Skip", "text"), 2: ("Fault", "red")})],
            ),
        ],
        [
            table(
                "Processes",
                "Memory of each process on a GPU, and whose process it is.",
                process,
                [
                    Column(title, f"max by ({process}) ({m(name)})", unit)
                    for title, name, unit in (
                        ("Memory", "process_memory_bytes", units.BytesIEC),
                        ("Peak", "process_memory_peak_bytes", units.BytesIEC),
                        ("SM use", "process_sm_utilization_ratio", units.PercentUnit),
                    )
                ],
                empty="No process",
            ),
            table(
                "Owners",
                "Who holds each GPU, with a process on it or not. Utilisation is the whole GPU's.",
                f"gpu, {OWNER}",
                [
                    Column("Owners of the GPU", of_owner(f"count by (gpu, uuid) ({owners})")),
                    Column(
                        "Memory",
                        f"sum by (gpu, {OWNER}) (max by (gpu, workload_container, {OWNER})"
                        f" ({m('workload_memory_bytes')}))",
                        units.BytesIEC,
                    ),
                    Column(
                        "GPU utilisation",
                        of_owner(per_board("utilization_ratio")),
                        units.PercentUnit,
                    ),
                ],
                empty="No owner",
            ),
        ],
    ]


def _gpu_graph(title: str, description: str, unit: str, name: str, *matchers: str):
    return graph(title, description, unit, {EACH: per_gpu(name, *matchers)})


def _activity() -> list[Line]:
    gpm = "Needs a board with GPU performance monitoring (Hopper or later)."
    ratio = units.PercentUnit
    return [
        [
            _gpu_graph(
                "Utilisation",
                "Share of the time in which any kernel ran, even one that only waits for a peer.",
                ratio,
                "utilization_ratio",
            ),
            _gpu_graph(
                "Peak utilisation",
                "The highest sample of the exporter's recent window: bursts between scrapes.",
                ratio,
                "utilization_max_ratio",
            ),
            _gpu_graph(
                "Memory controller",
                "Share of the time in which memory was read or written.",
                ratio,
                "memory_controller_utilization_ratio",
            ),
        ],
        [
            _gpu_graph("SM activity", f"Share of the SMs at work. {gpm}", ratio, "sm_active_ratio"),
            _gpu_graph("Tensor cores", f"Share of time busy. {gpm}", ratio, "tensor_active_ratio"),
            _gpu_graph("Memory bandwidth", f"Share in use. {gpm}", ratio, "dram_active_ratio"),
        ],
    ]


def _power() -> list[Line]:
    margin = (
        f"{per_gpu('temperature_margin_celsius')}"
        f" or {per_gpu('slowdown_temperature_celsius')} - {per_gpu('temperature_celsius')}"
    )
    held_back = rate(m("throttle_seconds_total", 'reason!="low_utilization"'))
    throttled = highest(16, "gpu, reason", f"max by (gpu, reason) ({held_back}) > 0")
    return [
        [
            graph(
                "Power",
                "Power drawn by each board, and the lowest limit that the driver enforces.",
                units.Watt,
                {EACH: per_gpu("power_watts"), "limit": f"min({m('power_limit_watts')})"},
            ),
            _gpu_graph("Temperature", "Of the GPU die.", units.Celsius, "temperature_celsius"),
            _gpu_graph(
                "Memory temperature",
                "Absent on boards without that sensor.",
                units.Celsius,
                "memory_temperature_celsius",
            ),
        ],
        [
            _gpu_graph(
                "SM clock",
                "A busy GPU whose clock is below the others' holds back a synchronous job.",
                units.Hertz,
                "clock_hertz",
                'clock="sm"',
            ),
            graph(
                "Thermal margin",
                "Degrees left before each GPU slows down.",
                units.Celsius,
                {EACH: margin},
            ),
            graph(
                "Time throttled",
                "Share of the time below full clocks, by reason. A power cap is normal under load.",
                units.PercentUnit,
                {EACH + " {{reason}}": throttled},
            ).no_value("No throttling reported"),
        ],
    ]
