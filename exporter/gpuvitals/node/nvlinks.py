"""When each NVLink went down or counted errors. Whether that is a fault is the GPU's health."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

from gpuvitals.devices.model import Device, NvLink
from gpuvitals.node.model import LinkEvent
from gpuvitals.node.rises import Rises


class NvLinkWatch:
    def __init__(self) -> None:
        # The last value of each counter, and a history only of those that have risen.
        self._counts: defaultdict[tuple[str, int], dict[str, int]] = defaultdict(dict)
        self._errors: dict[tuple[str, int, str], Rises] = {}
        self._down_at: dict[tuple[str, int], float | None] = {}  # Only links that have been up.
        self._latest: dict[str, tuple[int, Sequence[NvLink], list[LinkEvent]]] = {}

    def events(self, devices: Sequence[Device], now: float) -> Iterator[LinkEvent]:
        for device in devices:
            index, links, events = self._latest.get(device.uuid, (None, None, []))
            # Links are read less often than GPUs are sampled, and stay the same object until then.
            if links is not device.nvlinks or index != device.index:
                events = list(self._events_of(device, now))
                self._latest[device.uuid] = device.index, device.nvlinks, events
            yield from events

    def _events_of(self, device: Device, now: float) -> Iterator[LinkEvent]:
        gpus = (device.uuid,)
        for link in device.nvlinks:
            key, name = (device.uuid, link.link), f"NVLink {link.link} of GPU {device.index}"
            if link.up:
                self._down_at[key] = None
            elif key in self._down_at:
                down_at = self._down_at[key] = self._down_at[key] or now
                yield LinkEvent("down", name, "is down", down_at, gpus=gpus)
            counts = self._counts[key]
            for kind, value in link.errors.items():
                count = int(value)
                if (rise := count - counts.get(kind, count)) > 0:
                    self._errors.setdefault((*key, kind), Rises()).add(rise, now)
                counts[kind] = count
                if rises := self._errors.get((*key, kind)):
                    what, span = f"counted {rises.burst} {kind} errors", rises.span
                    yield LinkEvent("errors", name, what, *span, rises.burst, gpus)
