"""When each NVLink went down or counted errors. Whether that is a fault is the GPU's health."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

from gpuvitals.devices.model import Device
from gpuvitals.node.model import LinkEvent
from gpuvitals.node.rises import Rises


class NvLinkWatch:
    def __init__(self) -> None:
        self._errors: defaultdict[tuple[str, int, str], Rises] = defaultdict(Rises)
        self._down_at: dict[tuple[str, int], float | None] = {}  # Only links that have been up.

    def events(self, devices: Sequence[Device], now: float) -> Iterator[LinkEvent]:
        for device in devices:
            gpus = (device.uuid,)
            for link in device.nvlinks:
                key, name = (device.uuid, link.link), f"NVLink {link.link} of GPU {device.index}"
                if link.up:
                    self._down_at[key] = None
                elif key in self._down_at:
                    down_at = self._down_at[key] = self._down_at[key] or now
                    yield LinkEvent("down", name, "is down", down_at, gpus=gpus)
                for kind, count in link.errors.items():
                    rises = self._errors[device.uuid, link.link, kind]
                    rises.observe(int(count), now)
                    if rises.total:
                        what, span = f"counted {rises.burst} {kind} errors", rises.span
                        yield LinkEvent("errors", name, what, *span, rises.burst, gpus)
