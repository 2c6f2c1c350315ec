"""One health state for the node, from its GPUs, PCI bus, NVSwitches and RDMA ports."""
