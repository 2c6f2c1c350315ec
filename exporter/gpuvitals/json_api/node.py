"""The node's health, its PCI devices and its RDMA ports."""

from typing import Annotated

from msgspec import Struct

from gpuvitals.devices.health.model import HEALTH_STATES
from gpuvitals.host import pci, rdma
from gpuvitals.host.rdma_counters import CONGESTION, ERROR, RECEIVE, TRANSMIT
from gpuvitals.json_api.records import copy_as, doc, one_of
from gpuvitals.node.model import Node, Port
from gpuvitals.node.topology import PATHS


class NodeReasonJson(Struct):
    code: Annotated[str, doc("As in the metrics.")]
    state: Annotated[str, one_of(HEALTH_STATES)]
    component: Annotated[str, doc("A GPU, a port or a PCI address. Empty for the whole node.")]
    detail: Annotated[str, doc("What is wrong, and the remedy.")]


class NodeHealthJson(Struct):
    state: Annotated[str | None, one_of((*HEALTH_STATES, None))]
    unknown_reason: Annotated[str | None, doc("Why the state is null.")]
    reasons: Annotated[list[NodeReasonJson], doc("The worst first, with those of each GPU.")]


class PciDeviceJson(Struct):
    pci_bus_id: Annotated[str, doc("Spelled as in `devices`.")]
    kind: Annotated[str, one_of((pci.GPU, pci.NVSWITCH, pci.NIC, pci.BRIDGE))]
    numa_node: Annotated[int | None, doc("The NUMA node that it is attached to.")]
    width: Annotated[int | None, doc("Lanes of the link above it.")]
    generation: Annotated[int | None, doc("The generation of that link.")]
    best_width: Annotated[int | None, doc("The lanes that both ends can do.")]
    best_generation: Annotated[int | None, doc("The generation that both ends can do.")]
    errors: Annotated[dict[str, int], doc("PCIe errors since boot, by severity.")]


class ServedGpuJson(Struct):
    gpu: Annotated[int, doc("The GPU's index.")]
    uuid: Annotated[str, doc("The GPU's UUID.")]
    path: Annotated[str, one_of(PATHS)]


class RdmaPortJson(Struct):
    device: Annotated[str, doc("The adapter, such as mlx5_0.")]
    port: Annotated[int, doc("The port's number, from 1.")]
    fabric: Annotated[str, one_of((rdma.INFINIBAND, rdma.ROCE, rdma.EFA))]
    pci_bus_id: Annotated[str | None, doc("The adapter's address.")]
    up: Annotated[bool | None, doc("Whether the port is active. Null if it could not be read.")]
    state: Annotated[str | None, doc("Such as active, init or down; gone if the adapter is.")]
    physical_state: Annotated[str | None, doc("Such as linkup, polling or disabled.")]
    rate_bytes_per_second: Annotated[float | None, doc("The rate of an active link.")]
    drops: Annotated[int, doc("Times that the link went down since the exporter started.")]
    transmit_bytes: Annotated[int | None, doc("Bytes that the port has sent.")]
    receive_bytes: Annotated[int | None, doc("Bytes that the port has received.")]
    errors: Annotated[dict[str, int], doc("By the kernel's name for the counter.")]
    congestion: Annotated[dict[str, int], doc("By the kernel's name for the counter.")]
    absent: Annotated[dict[str, str], doc("Why each other counter has no value.")]
    gpus: Annotated[list[ServedGpuJson], doc("The GPUs to which no port is closer.")]


class SwitchErrorJson(Struct):
    pci_bus_id: Annotated[str, doc("The NVSwitch's address.")]
    code: Annotated[int, doc("The SXid.")]
    fatal: Annotated[bool, doc("Whether the driver called it fatal.")]
    count: Annotated[int, doc("How often it was seen.")]
    last_seen_unix_ms: Annotated[int, doc("When it last happened.")]


class NodeJson(Struct):
    health: NodeHealthJson
    expected_gpus: Annotated[int | None, doc("`--expect-gpus`, or else what the kernel lists.")]
    found_gpus: Annotated[int | None, doc("GPUs that NVML has listed, down or not.")]
    rdma_ports: Annotated[list[RdmaPortJson], doc("The ports that have had a cable.")]
    pci_devices: Annotated[
        list[PciDeviceJson], doc("GPUs, NVSwitches, RDMA adapters, and bridges that have errors.")
    ]
    nvswitch_errors: Annotated[list[SwitchErrorJson], doc("SXids in the kernel log.")]


def node_record(node: Node) -> NodeJson:
    reasons = [copy_as(NodeReasonJson, fault) for fault in node.faults]
    return NodeJson(
        NodeHealthJson(node.state, node.unknown_because or None, reasons),
        node.expected_gpus,
        node.found_gpus,
        [_port(port) for port in node.ports],
        [
            copy_as(
                PciDeviceJson,
                place.link,
                pci_bus_id=place.pci_bus_id,
                kind=place.kind,
                numa_node=place.numa_node,
                errors=dict(place.errors),
            )
            for place in node.pci.values()
            if place.model and (place.kind != pci.BRIDGE or any(place.errors.values()))
        ],
        [
            copy_as(SwitchErrorJson, error, last_seen_unix_ms=int(error.seen_at * 1000))
            for error in node.switch_errors
        ],
    )


def _port(port: Port) -> RdmaPortJson:
    reading, counts = port.reading, port.reading.counts
    return copy_as(
        RdmaPortJson,
        reading,
        pci_bus_id=reading.pci_bus_id or None,
        state=reading.state or None,
        physical_state=reading.physical_state or None,
        rate_bytes_per_second=reading.bytes_per_second,
        drops=port.drops,
        transmit_bytes=counts.traffic(TRANSMIT),
        receive_bytes=counts.traffic(RECEIVE),
        errors=counts.of_role(ERROR),
        congestion=counts.of_role(CONGESTION),
        absent=dict(counts.absent),
        gpus=[copy_as(ServedGpuJson, gpu) for gpu in port.gpus],
    )
