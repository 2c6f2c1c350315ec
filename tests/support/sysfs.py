"""A machine's PCI bus, RDMA ports and kernel log, as files laid out like the kernel's."""

import os
import shutil
import time

_SPEEDS = {1: "2.5", 2: "5.0", 3: "8.0", 4: "16.0", 5: "32.0", 6: "64.0"}
_AER_TOTALS = {"correctable": "COR", "nonfatal": "NONFATAL", "fatal": "FATAL"}
_LINK_COUNTERS = """port_xmit_data port_rcv_data port_xmit_packets port_rcv_packets link_downed
    symbol_error link_error_recovery port_rcv_errors local_link_integrity_errors
    excessive_buffer_overrun_errors port_rcv_remote_physical_errors port_xmit_discards
    port_xmit_wait VL15_dropped"""
_MLX5_COUNTERS = """lifespan local_ack_timeout_err packet_seq_err out_of_sequence rnr_nak_retry_err
    rx_icrc_encapsulated req_transport_retries_exceeded out_of_buffer"""
_ROCE_COUNTERS = "np_cnp_sent rp_cnp_handled np_ecn_marked_roce_packets"
_EFA_COUNTERS = """lifespan tx_bytes rx_bytes tx_pkts rx_pkts rx_drops retrans_pkts
    retrans_timeout_events unresponsive_remote_events impaired_remote_conn_events"""


def kernel_spelling(pci_bus_id):
    return pci_bus_id[-12:].lower()


def write(folder, **files):
    """Replaces each file at once, so that a reader never sees it empty."""
    folder.mkdir(parents=True, exist_ok=True)
    for name, text in files.items():
        path = f"{folder}/{name}"
        draft = f"{path}.new" if os.path.exists(path) else path
        with open(draft, "wb", buffering=0) as file:
            file.write(f"{text}\n".encode())
        if draft != path:
            os.replace(draft, path)


class PciDevice:
    def __init__(self, folder):
        self.folder, self.address = folder, folder.name

    def link(self, width=None, generation=None, of="current"):
        if width:
            write(self.folder, **{f"{of}_link_width": width})
        if generation:
            write(self.folder, **{f"{of}_link_speed": f"{_SPEEDS[generation]} GT/s PCIe"})

    def errors(self, **counts):
        for severity, count in counts.items():
            text = (
                f"RxErr 0\nBadTLP {count}\nNonFatalErr 0\nTOTAL_ERR_{_AER_TOTALS[severity]} {count}"
            )
            write(self.folder, **{f"aer_dev_{severity}": text})

    def bind(self, driver):
        (self.folder / "driver").unlink(missing_ok=True)
        if driver:
            (self.folder / "driver").symlink_to(f"../../bus/pci/drivers/{driver}")


class Port:
    def __init__(self, folder, adapter):
        self.folder, self.adapter = folder, adapter

    def up(self, gigabits=400):
        rate = f"{gigabits} Gb/sec (4X NDR)"
        write(self.folder, rate=rate, phys_state="5: LinkUp", state="4: ACTIVE")

    def down(self):
        write(self.folder, state="1: DOWN", phys_state="2: Polling", rate="10 Gb/sec (4X SDR)")

    def counter_file(self, name):
        return next(self.folder.glob(f"*counters/{name}"))

    def count(self, **values):
        for name, value in values.items():
            write(self.counter_file(name).parent, **{name: value})


class Machine:
    def __init__(self, folder):
        self.sysfs, self.procfs, self.kmsg = folder / "sys", folder / "proc", folder / "kmsg"
        self.state_dir = folder / "state"
        (self.sysfs / "bus/pci/devices").mkdir(parents=True)
        (self.sysfs / "class/infiniband").mkdir(parents=True)
        self._next_bus = 0
        self.boot()

    @property
    def env(self):
        return {
            "GPUVITALS_PATH_SYSFS": str(self.sysfs),
            "GPUVITALS_PATH_PROCFS": str(self.procfs),
            "GPUVITALS_PATH_KMSG": str(self.kmsg),
            "GPUVITALS_STATE_DIR": str(self.state_dir),
        }

    def boot(self):
        write(self.procfs / "sys/kernel/random", boot_id=os.urandom(16).hex())
        self.kmsg.write_text("")

    def log(self, *messages):
        with self.kmsg.open("a") as file:
            for message in messages:
                file.write(f"4,100,{int(time.monotonic() * 1e6)},-;{message}\n")

    def device(self, parent, code, vendor, driver, address=None, model="0x0001", numa=0):
        self._next_bus += 1
        address = address or f"0001:{self._next_bus:02x}:00.0"
        above = parent.folder if parent else self.sysfs / f"devices/pci0000:{numa * 0x80:02x}"
        device = PciDevice(above / address)
        place = {"numa_node": numa, "local_cpulist": f"{numa * 512}-{numa * 512 + 511}"}
        write(device.folder, vendor=vendor, device=model, **{"class": code}, **place)
        for of in ("current", "max"):
            device.link(16, 5, of)
        device.errors(correctable=0, nonfatal=0, fatal=0)
        device.bind(driver)
        (self.sysfs / "bus/pci/devices" / address).symlink_to(device.folder)
        return device

    def bridge(self, parent=None, vendor="0x8086", numa=0):
        return self.device(parent, "0x060400", vendor, "pcieport", numa=numa)

    def switch(self, numa=0):
        """A PCIe switch's upward port, in a root port of its own."""
        return self.bridge(self.bridge(numa=numa), "0x1000", numa)

    def gpu(self, pci_bus_id, switch=None, driver="nvidia", model="0x2330", numa=0):
        """`slot` on the result is the port that it sits in."""
        address, slot = kernel_spelling(pci_bus_id), self.bridge(switch, numa=numa)
        gpu = self.device(slot, "0x030200", "0x10de", driver, address, model, numa)
        gpu.slot = slot
        if driver == "nvidia":
            (self.procfs / "driver/nvidia/gpus" / address).mkdir(parents=True)
        return gpu

    def unplug(self, device):
        (self.sysfs / "bus/pci/devices" / device.address).unlink()
        shutil.rmtree(self.procfs / "driver/nvidia/gpus" / device.address, ignore_errors=True)
        for name in device.folder.glob("infiniband/*"):
            (self.sysfs / "class/infiniband" / name.name).unlink()

    def port(self, name, fabric="infiniband", switch=None, numa=0, board="MT_0000000838"):
        driver = "efa" if fabric == "efa" else "mlx5_core"
        code = "0x020700" if fabric == "infiniband" else "0x020000"
        adapter = self.device(self.bridge(switch, numa=numa), code, "0x15b3", driver, numa=numa)
        folder = adapter.folder / "infiniband" / name
        write(folder, board_id=board)
        (folder / "device").symlink_to("../..")
        port = Port(folder / "ports/1", adapter)
        layer, link, own = {
            "infiniband": ("InfiniBand", _LINK_COUNTERS, _MLX5_COUNTERS),
            "roce": ("Ethernet", _LINK_COUNTERS, f"{_MLX5_COUNTERS} {_ROCE_COUNTERS}"),
            "efa": ("Unknown", "", _EFA_COUNTERS),
        }[fabric]
        write(port.folder, link_layer=layer)
        write(port.folder / "counters", **dict.fromkeys(link.split(), 0))
        write(port.folder / "hw_counters", **dict.fromkeys(own.split(), 0))
        if fabric != "infiniband":
            port.interface = adapter.folder / "net/eth1"
            write(port.interface, dev_port=0, operstate="up", carrier=1, carrier_down_count=1)
        port.up()
        (self.sysfs / "class/infiniband" / name).symlink_to(folder)
        return port

    def like_hgx(self, pci_bus_ids):
        """Puts each GPU on a PCIe switch beside an adapter. Returns the GPUs and the ports."""
        gpus, ports = [], []
        for index, pci_bus_id in enumerate(pci_bus_ids):
            numa = index * 2 // len(pci_bus_ids)
            switch = self.switch(numa)
            gpus.append(self.gpu(pci_bus_id, switch, numa=numa))
            ports.append(self.port(f"mlx5_{index}", switch=switch, numa=numa))
        return gpus, ports
