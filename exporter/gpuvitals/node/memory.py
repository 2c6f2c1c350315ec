"""What the node's health needs to know from before the exporter's start, in the state folder."""

import logging
import os
from pathlib import Path
from typing import Annotated, Literal

from msgspec import Meta, MsgspecError, Struct, json

from gpuvitals.host.hardware_log import MAX_SWITCH_ERRORS, SwitchError
from gpuvitals.host.rdma import MAX_PORTS
from gpuvitals.host.sysfs import cached_attribute
from gpuvitals.settings import Settings
from gpuvitals.util.files import read_file
from gpuvitals.util.text import printable

_log = logging.getLogger(__name__)

_MAX_BYTES = 2**20
_Name = Annotated[str, Meta(pattern=r"^[ -~]{0,64}\Z")]


class CabledPort(Struct, frozen=True):
    device: _Name
    port: Annotated[int, Meta(ge=1, le=999)]
    fabric: _Name
    # These two hold for one boot, since the next may come with other cards or cables.
    pci_bus_id: _Name = ""
    best_bytes_per_second: Annotated[float, Meta(ge=0, le=1e15)] = 0.0


class _Stored(Struct, frozen=True):
    version: Literal[1] = 1
    boot_id: str = ""
    ports: Annotated[tuple[CabledPort, ...], Meta(max_length=MAX_PORTS)] = ()
    switch_errors: Annotated[tuple[SwitchError, ...], Meta(max_length=MAX_SWITCH_ERRORS)] = ()


class NodeMemory:
    """The ports that have had a cable, and this boot's fatal NVSwitch errors.

    With no settings, as for a simulated node, nothing is read or written.
    """

    def __init__(self, settings: Settings | None = None) -> None:
        self.ports: dict[tuple[str, int], CabledPort] = {}
        self.switch_errors: dict[tuple[str, int], SwitchError] = {}
        self._path: Path | None = None
        self._saved = _Stored()
        self._warned = False
        if settings:
            # A home folder, which is the default place, may be shared by many nodes.
            host = (os.environ.get("NODE_NAME") or os.uname().nodename).replace("/", "_")
            path = Path(settings.state_dir, "nodes", f"{host}.json")
            self._boot_id = cached_attribute(f"{settings.procfs}/sys/kernel/random/boot_id")
            if self._load(path) and settings.keeps_state:
                self._path = path

    def save(self) -> None:
        if self._path is None:
            return
        ports, errors = tuple(self.ports.values())[-MAX_PORTS:], tuple(self.switch_errors.values())
        stored = _Stored(1, self._boot_id, ports, errors[:MAX_SWITCH_ERRORS])
        if (stored.ports, stored.switch_errors) == (self._saved.ports, self._saved.switch_errors):
            return
        self._saved = stored
        draft = self._path.with_suffix(f".{os.getpid()}.new")
        try:
            self._path.parent.mkdir(parents=True, exist_ok=True)
            draft.write_bytes(json.encode(stored))
            draft.replace(self._path)
        except OSError as error:
            if not self._warned:
                _log.warning("a restart will forget ports and NVSwitch faults: %s", error)
            self._warned = True

    def _load(self, path: Path) -> bool:
        """Returns False for a later release's file, which must not be overwritten."""
        document = None
        try:
            text = read_file(str(path), _MAX_BYTES)
            document = json.decode(text)
            stored = json.decode(text, type=_Stored)
        except (FileNotFoundError, NotADirectoryError):
            return True
        except (OSError, MsgspecError, ValueError, RecursionError) as error:
            _log.warning("ignoring %s: %s", path, error)
            return not isinstance(document, dict) or document.get("version", 1) == 1
        self._saved = stored
        same_boot = stored.boot_id == self._boot_id
        for port in stored.ports:
            kept = port if same_boot else CabledPort(port.device, port.port, port.fabric)
            self.ports[port.device, port.port] = kept
        for each in stored.switch_errors if same_boot else ():
            if printable(each.pci_bus_id, 16) == each.pci_bus_id:
                self.switch_errors[each.pci_bus_id, each.code] = each
        return True
