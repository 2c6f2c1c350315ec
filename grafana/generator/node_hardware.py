"""The node dashboard's rows about the node itself: its health, its PCI bus and its RDMA ports."""

from grafana_foundation_sdk.models import units

from grafana.generator.board import Line
from grafana.generator.node_queries import HEALTH, node
from grafana.generator.panels import UP_OR_DOWN, Column, graph, stat, table, timeline
from grafana.generator.promql import highest, increase, rate

PORT = "device, port"
EACH_PORT = "{{device}}:{{port}}"
LINES = 12


def health_number(select) -> str:
    """0, 1 or 2 for each node that `select` covers, as `HEALTH` names them."""
    degraded, failed = (select("node_health_state", f'state="{s}"') for s in ("degraded", "failed"))
    return f"max by (cluster, instance) ({degraded}) + 2 * max by (cluster, instance) ({failed})"


def node_summary() -> Line:
    found, expected = (f"max({node(f'node_{each}_gpus')})" for each in ("found", "expected"))
    return [
        stat(
            "Node health",
            "Whether the node is fit for jobs, from its GPUs, PCI bus and RDMA ports.",
            f"max({health_number(node)})",
            words=HEALTH,
        ),
        stat(
            "GPUs missing",
            "GPUs that the kernel or `--expect-gpus` counts, and the driver does not list.",
            f"clamp_min({expected} - {found}, 0)",
            red_from=1,
        ),
        stat(
            "RDMA ports down",
            "Of the ports that have had a cable.",
            f"sum(max by ({PORT}) ({node('rdma_port_up')}) == bool 0)",
            red_from=1,
        ).no_value("No RDMA port"),
    ]


def node_health() -> list[Line]:
    faults = f"max by (component, reason) ({node('node_fault_info')})"

    def pcie_errors(severity: str) -> Column:
        counts = node("pcie_errors_total", f'severity="{severity}"')
        return Column(severity.capitalize(), f"max by (pci_bus_id, kind) ({counts})")

    return [
        [
            timeline(
                "Node state",
                "The node's one health state.",
                "Node",
                f"max({health_number(node)})",
                HEALTH,
            ),
            graph(
                "Node faults",
                "Why the node was degraded or failed, and when. `gpuvitals check` has the remedy.",
                units.NoUnit,
                {"{{component}}: {{reason}}": faults},
                stacked=True,
            ).no_value("No fault reported"),
        ],
        [
            table(
                "PCIe errors",
                "As the kernel has counted them since boot. A bridge is listed once it has any.",
                "pci_bus_id, kind",
                [pcie_errors(severity) for severity in ("fatal", "nonfatal", "correctable")],
                empty="The kernel counts no PCIe errors here",
            ),
            table(
                "NVSwitch errors",
                "SXids in the kernel log. A fatal one fails the node.",
                "pci_bus_id, sxid, severity",
                [
                    Column(
                        "Count",
                        f"max by (pci_bus_id, sxid, severity) ({node('nvswitch_errors_total')})",
                    )
                ],
                empty="No NVSwitch error reported",
            ),
        ],
    ]


def network() -> list[Line]:
    def per_port(expr: str) -> str:
        return f"max by ({PORT}) ({expr})"

    def by_kind(expr: str) -> str:
        return f"max by ({PORT}, kind) ({expr})"

    def rising(name: str) -> dict[str, str]:
        expr = f"{by_kind(rate(node(name)))} > 0"
        return {EACH_PORT + " {{kind}}": highest(LINES, f"{PORT}, kind", expr)}

    def traffic(name: str) -> dict[str, str]:
        return {EACH_PORT: per_port(rate(node(name)))}

    up = per_port(node("rdma_port_up"))
    served = f"max by (gpu, {PORT}, path) ({node('rdma_gpu_info')})"
    rate_in_bits = "8 * " + per_port(node("rdma_port_rate_bytes_per_second"))
    errors = f"sum by ({PORT}) ({by_kind(increase(node('rdma_errors_total')))})"
    return [
        [
            table(
                "RDMA ports",
                "Ports that have had a cable. Drops and errors are those of the time range.",
                PORT,
                [
                    Column("Errors", errors),
                    Column("State", up, words=UP_OR_DOWN),
                    Column("Rate", rate_in_bits, units.BitsPerSecondSI),
                    Column("Drops", per_port(increase(node("rdma_port_drops_total")))),
                ],
                empty="No RDMA port",
            ),
            table(
                "Ports and their GPUs",
                "The ports closest to each GPU, and what the two share on the PCI tree.",
                f"gpu, {PORT}, path",
                [Column("State", f"{served} * on ({PORT}) group_left () {up}", words=UP_OR_DOWN)],
                empty="The PCI tree pairs no port with a GPU",
            ),
        ],
        [
            graph(
                "RDMA sent",
                "By port.",
                units.BytesPerSecondSI,
                traffic("rdma_transmit_bytes_total"),
            ),
            graph(
                "RDMA received",
                "By port.",
                units.BytesPerSecondSI,
                traffic("rdma_receive_bytes_total"),
            ),
        ],
        [
            graph(
                "RDMA errors",
                "Each second, for counters that rise. A bad port's peers lose packets too.",
                units.NoUnit,
                rising("rdma_errors_total"),
            ).no_value("No counter rises"),
            graph(
                "RDMA congestion",
                "Each second: ticks spent waiting to send, congestion notices and resent packets.",
                units.NoUnit,
                rising("rdma_congestion_total"),
            ).no_value("No counter rises"),
        ],
    ]
