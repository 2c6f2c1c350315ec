"""Which RDMA adapter serves which GPU: the closest on the PCI tree, as NCCL chooses."""

from collections import defaultdict
from collections.abc import Mapping, Sequence

from gpuvitals.devices.model import Device
from gpuvitals.host.pci import PciDevice
from gpuvitals.node.model import ServedGpu

PATHS = ("switch", "host_bridge", "numa")


def served_gpus(
    adapters: set[str], devices: Sequence[Device], pci: Mapping[str, PciDevice]
) -> dict[str, tuple[ServedGpu, ...]]:
    """By each adapter's PCI bus id. A virtual machine that hides the tree gets no pairs."""
    served = defaultdict(list)
    for device in devices:
        if gpu := pci.get(device.pci_bus_id):
            nearness = {each: _nearness(gpu, pci[each]) for each in adapters if each in pci}
            best = max(nearness.values(), default=0)
            for adapter in (each for each in nearness if best and nearness[each] == best):
                path = PATHS[max(3 - best, 0)]
                served[adapter].append(ServedGpu(device.index, device.uuid, path))
    return {adapter: tuple(gpus) for adapter, gpus in served.items()}


def _nearness(gpu: PciDevice, adapter: PciDevice) -> int:
    if shared := len(set(gpu.bridges) & set(adapter.bridges)):
        return 2 + shared
    if gpu.bridges and adapter.bridges and gpu.root == adapter.root:
        return 2
    return int(gpu.numa_node is not None and gpu.numa_node == adapter.numa_node)
