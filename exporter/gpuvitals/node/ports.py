"""Judges RDMA ports: down, flapping, slower than they should be, or counting errors."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Sequence

from gpuvitals.host.rdma import RdmaPort, is_excluded
from gpuvitals.host.rdma_counters import BY_NAME, ERROR, LINK_DOWNED, RECEIVE, TRANSMIT
from gpuvitals.host.scanner import HostScan
from gpuvitals.node.memory import CabledPort, NodeMemory
from gpuvitals.node.model import DEGRADED, FAILED, RECENT_SECONDS, LinkEvent, NodeFault
from gpuvitals.node.rises import Rises

_FLAPS = 3
_FEWEST_PEERS = 3  # With fewer like ports, one that is slower may be meant for storage.
_CHECK_CABLE = "Check its cable, transceiver and switch port."
# A program that ends or posts no receive raises these, on a sound network.
_NO_EVIDENCE = (LINK_DOWNED, "rnr_nak_retry_err")


class _History:
    def __init__(self) -> None:
        self.errors: defaultdict[str, Rises] = defaultdict(Rises)
        self.over_limit_at: dict[str, float] = {}
        self.drops = Rises()
        self.up: bool | None = None
        self.slow = False
        self.down_at: float | None = None
        self.back_at: float | None = None
        self.slow_at: float | None = None
        self._seen_drops = 0
        self._carrier = Rises()

    def observe(self, port: RdmaPort, slow: bool, now: float) -> None:
        if self.up and port.up is False:
            self.down_at, self._seen_drops = now, self._seen_drops + 1
        elif self.up is False and port.up:
            self.back_at = now
        if slow and not self.slow and self.up is not None:
            self.slow_at = now
        self.up, self.slow = self.up if port.up is None else port.up, slow
        for name, value in port.counts.values.items():
            counter = BY_NAME.get(name)
            if counter and counter.role == ERROR and self.errors[name].observe(value, now):
                limit = counter.limit
                if limit and self.errors[name].within(limit.seconds, now) > limit.errors:
                    self.over_limit_at[name] = now
        if port.counts.carrier_losses is not None:
            self._carrier.observe(port.counts.carrier_losses, now)
        # All three see the same drops, but a sample misses short ones and a counter can be full.
        drops = max(self._seen_drops, self.errors[LINK_DOWNED].total, self._carrier.total)
        self.drops.add(drops - self.drops.total, now)


class PortWatch:
    def __init__(self, memory: NodeMemory, exclude: Collection[str] = ()) -> None:
        self._memory, self._exclude = memory, exclude
        self._histories: dict[tuple[str, int], _History] = {}
        self.ports: list[tuple[RdmaPort, int]] = []  # With their drops.
        self.faults: list[NodeFault] = []
        self.events: list[LinkEvent] = []

    def update(self, scan: HostScan, now: float) -> None:
        ports = [port for port in scan.ports if self._has_had_cable(port)]
        ports += self._vanished(scan)
        self._histories = {
            key: self._histories.get(key) or _History()
            for key in ((port.device, port.port) for port in ports)
        }
        self.ports, self.faults, self.events = [], [], []
        for port in ports:
            history = self._histories[port.device, port.port]
            due = self._due_rate(port, ports)
            history.observe(port, due is not None, now)
            self.ports.append((port, history.drops.total))
            self.faults += _faults(port, history, due, now)
            self.events += _events(port, history, due)

    def _has_had_cable(self, port: RdmaPort) -> bool:
        known = self._memory.ports.get((port.device, port.port))
        used = any(
            count and (name == LINK_DOWNED or BY_NAME[name].role in (TRANSMIT, RECEIVE))
            for name, count in port.counts.values.items()
            if name in BY_NAME
        )
        if not (known or used or port.up or port.physical_state == "linkup"):
            return False
        best = max(port.bytes_per_second or 0.0, known.best_bytes_per_second if known else 0.0)
        self._memory.ports[port.device, port.port] = CabledPort(
            port.device, port.port, port.fabric, port.pci_bus_id, best
        )
        return True

    def _vanished(self, scan: HostScan) -> Iterator[RdmaPort]:
        """An adapter that still has a driver was only renamed, or given to a pod or a guest."""
        listed = {(port.device, port.port) for port in scan.ports}
        for key, known in self._memory.ports.items():
            if key in listed or not known.pci_bus_id or is_excluded(*key, self._exclude):
                continue
            adapter = scan.pci.get(known.pci_bus_id)
            if scan.pci and not (adapter and adapter.driver):
                yield RdmaPort(*key, known.fabric, known.pci_bus_id, state="gone")

    def _due_rate(self, port: RdmaPort, ports: Sequence[RdmaPort]) -> float | None:
        """The rate that the port should have, if it has less: its best, or that of its peers."""
        if not port.bytes_per_second:
            return None
        due = self._memory.ports[port.device, port.port].best_bytes_per_second
        alike = Counter(
            peer.bytes_per_second
            for peer in ports
            if peer.bytes_per_second and (peer.board, peer.fabric) == (port.board, port.fabric)
        )
        usual, count = alike.most_common(1)[0]
        if port.board and count >= _FEWEST_PEERS and count == alike.total() - 1:
            due = max(due, usual)
        return due if due > port.bytes_per_second else None


def _faults(
    port: RdmaPort, history: _History, due: float | None, now: float
) -> Iterator[NodeFault]:
    name, drops = port.name, history.drops.within(RECENT_SECONDS, now)
    if history.up is False:  # Only a reading shows that it is back.
        remedy = "Check the subnet manager." if port.state in ("init", "armed") else _CHECK_CABLE
        if port.state == "gone":
            remedy = "Check the kernel log."
        detail = f"{name} {_down(port)}. {remedy} If no job needs it, list it in --rdma.exclude."
        yield NodeFault("rdma_port_down", FAILED, name, detail)
    if drops >= _FLAPS:
        detail = f"{name} went down {drops} times in 15 minutes. {_CHECK_CABLE}"
        yield NodeFault("rdma_port_flapping", FAILED, name, detail)
    elif drops and port.up:
        detail = f"{name} went down in the last 15 minutes, and is back. {_CHECK_CABLE}"
        yield NodeFault("rdma_port_dropped", DEGRADED, name, detail)
    if due:
        yield NodeFault(
            "rdma_port_slow", DEGRADED, name, f"{name} {_slow(port, due)}. {_CHECK_CABLE}"
        )
    if kinds := [kind for kind, at in history.over_limit_at.items() if now - at < RECENT_SECONDS]:
        physical = any(BY_NAME[kind].physical for kind in kinds)
        counts = ", ".join(f"{history.errors[kind].within(3600, now)} {kind}" for kind in kinds)
        remedy = _CHECK_CABLE if physical else "The fault may be at a peer or in the fabric."
        detail = f"{name} counted {counts} within an hour. {remedy}"
        yield NodeFault("rdma_errors", DEGRADED, name, detail)


def _events(port: RdmaPort, history: _History, due: float | None) -> Iterator[LinkEvent]:
    def event(kind: str, what: str, *span: float | None, errors: int = 0) -> LinkEvent:
        began_at, ended_at = span
        return LinkEvent(kind, port.name, what, began_at, ended_at, errors, between_nodes=True)

    drops = history.drops
    if history.up is False:
        yield event("down", _down(port), history.down_at, None)
    elif drops.total:
        what = "went down" if drops.burst == 1 else f"went down {drops.burst} times"
        yield event("down", what, drops.burst_began_at, max(drops.last_at, history.back_at or 0))
    if due:
        yield event("slow", _slow(port, due), history.slow_at, None)
    for name, rises in history.errors.items():
        if rises.total and name not in _NO_EVIDENCE:
            kind = "errors" if BY_NAME[name].physical else "retries"
            what = f"counted {rises.burst} {name}"
            yield event(kind, what, *rises.span, errors=rises.burst)


def _down(port: RdmaPort) -> str:
    if port.state == "gone":
        return "has disappeared"
    if port.state in ("down", ""):
        return f"is down ({port.physical_state})" if port.physical_state else "is down"
    return f"is not active ({port.state})"


def _slow(port: RdmaPort, due: float) -> str:
    return f"runs at {(port.bytes_per_second or 0) * 8e-9:g} of {due * 8e-9:g} Gb/s"
