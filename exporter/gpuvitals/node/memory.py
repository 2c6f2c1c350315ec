"""What the node's health needs to know from before the exporter's start, in the state folder."""

import logging
import os
from concurrent.futures import Future, wait
from pathlib import Path
from typing import Annotated, Literal

from msgspec import Meta, MsgspecError, Struct, json

from gpuvitals.host.hardware_log import MAX_SWITCH_ERRORS, SwitchError
from gpuvitals.host.pci_address import is_address
from gpuvitals.host.rdma import MAX_PORTS
from gpuvitals.host.sysfs import cached_attribute
from gpuvitals.settings import Settings
from gpuvitals.util.background import in_background
from gpuvitals.util.files import read_file

_log = logging.getLogger(__name__)

_MAX_BYTES = 2**20
_SECONDS_TO_WAIT = 2.0  # At the start and at the end.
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

    The folder may be on a network file system that hangs, so only other threads touch it. With no
    settings, as for a simulated node, nothing is read or written.
    """

    def __init__(self, settings: Settings | None = None) -> None:
        self.ports: dict[tuple[str, int], CabledPort] = {}
        self.switch_errors: dict[tuple[str, int], SwitchError] = {}
        self._loading: Future[_Stored | None] | None = None
        self._saving: Future[None] | None = None
        self._saved: _Stored | None = None  # None while the file must be left alone.
        self._warned = False
        if settings:
            # A home folder, which is the default place, may be shared by many nodes.
            host = (os.environ.get("NODE_NAME") or os.uname().nodename).replace("/", "_")
            self._path = path = Path(settings.state_dir, "nodes", f"{host}.json")
            self._boot_id = cached_attribute(f"{settings.procfs}/sys/kernel/random/boot_id")
            self._writes = settings.keeps_state
            self._loading = in_background(lambda: _load(path))
            wait([self._loading], _SECONDS_TO_WAIT)
            self.sync()

    def sync(self) -> None:
        """Takes in the file once it has been read, and then writes each change to it."""
        if self._loading and self._loading.done():
            self._saved, self._loading = self._loading.result(), None
            self._recall(self._saved or _Stored())
        if self._saved is None or not self._writes or (self._saving and not self._saving.done()):
            return
        ports = tuple(self.ports.values())[-MAX_PORTS:]
        errors = tuple(self.switch_errors.values())[:MAX_SWITCH_ERRORS]
        if (ports, errors) != (self._saved.ports, self._saved.switch_errors):
            self._saved = stored = _Stored(1, self._boot_id, ports, errors)
            self._saving = in_background(lambda: self._write(stored))

    def close(self) -> None:
        for _ in range(2):  # A change may have come while the last one was being written.
            self.sync()
            wait([self._saving] if self._saving else [], _SECONDS_TO_WAIT / 2)

    def _recall(self, stored: _Stored) -> None:
        same_boot = stored.boot_id == self._boot_id
        for port in stored.ports:
            kept = port if same_boot else CabledPort(port.device, port.port, port.fabric)
            self.ports.setdefault((port.device, port.port), kept)
        for error in stored.switch_errors if same_boot else ():
            if is_address(error.pci_bus_id):
                self.switch_errors.setdefault((error.pci_bus_id, error.code), error)
        if not same_boot and self._saved:
            self._saved = _Stored()  # So that the file gets this boot's id.

    def _write(self, stored: _Stored) -> None:
        draft = self._path.with_suffix(f".{os.getpid()}.new")
        try:
            self._path.parent.mkdir(parents=True, exist_ok=True)
            draft.write_bytes(json.encode(stored))
            draft.replace(self._path)
        except OSError as error:
            if not self._warned:
                _log.warning("a restart will forget ports and NVSwitch faults: %s", error)
            self._warned = True


def _load(path: Path) -> _Stored | None:
    """Returns None for a later release's file, which must not be overwritten."""
    document = None
    try:
        text = read_file(str(path), _MAX_BYTES)
        document = json.decode(text)
        return json.decode(text, type=_Stored)
    except (FileNotFoundError, NotADirectoryError):
        return _Stored()
    except (OSError, MsgspecError, ValueError, RecursionError) as error:
        _log.warning("ignoring %s: %s", path, error)
        return None if isinstance(document, dict) and document.get("version", 1) != 1 else _Stored()
