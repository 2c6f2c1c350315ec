"""The node's health, and what sysfs shows of its PCI bus and RDMA ports."""

from collections.abc import Iterator

from gpuvitals.doctor.findings import Finding, broken, note, ok, warning
from gpuvitals.host.rdma import SATURATED
from gpuvitals.node.model import FAILED, Node, Port
from gpuvitals.sampling.snapshot import Snapshot


def check_node(snapshot: Snapshot, sysfs: str) -> Iterator[Finding]:
    node = snapshot.node
    # The driver's and the GPUs' own findings have told the rest.
    told = {reason.code for d in snapshot.devices if d.health for reason in d.health.reasons}
    for fault in node.faults:
        if fault.code != "driver_unavailable" and not (
            fault.code in told and fault.component.startswith("GPU ")
        ):
            text, _, remedy = fault.detail.partition(". ")
            named = fault.code == "gpu_missing" and fault.component
            subject = f"GPU at {fault.component}" if named else "node"
            yield (broken if fault.state == FAILED else warning)(subject, text, remedy)
    if snapshot.devices:
        yield _pci(node, [device.pci_bus_id for device in snapshot.devices], sysfs)
    if not node.ports:
        yield note("RDMA", f"no port with a cable in {sysfs}/class/infiniband")
    for port in node.ports:
        yield from _port(port)


def _pci(node: Node, addresses: list[str], sysfs: str) -> Finding:
    places = [node.pci[address] for address in addresses if address in node.pci]
    if not places:
        return note(
            "PCI",
            f"{sysfs} lists none of the GPUs, so PCIe errors and narrow links are not seen; "
            "--path.sysfs names the host's",
        )
    unseen = [
        *([] if any(place.errors for place in places) else ["error counts (AER)"]),
        *([] if any(place.link.best_width for place in places) else ["the sizes of the slots"]),
    ]
    if unseen:
        return note("PCI", f"the firmware or the hypervisor hides {' and '.join(unseen)}")
    return ok("PCI", "links and error counts are readable")


def _port(port: Port) -> Iterator[Finding]:
    reading = port.reading
    if reading.up:
        rate = f" at {reading.bytes_per_second * 8e-9:g} Gb/s" if reading.bytes_per_second else ""
        gpus = ", ".join(str(each.gpu) for each in port.gpus)
        yield ok(reading.name, f"{reading.fabric}, active{rate}{gpus and f', beside GPU {gpus}'}")
    absent = reading.counts.absent
    if full := [name for name in absent if absent[name] == SATURATED]:
        remedy = f"Clear them with `perfquery -R -C {reading.device} -P {reading.port}`."
        yield warning(reading.name, f"full counters hide new errors: {', '.join(full)}", remedy)
    if others := [name for name in absent if name not in full]:
        yield note(reading.name, f"counters that give no value: {', '.join(others)}")
