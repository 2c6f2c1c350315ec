"""The file in the state folder that keeps each GPU's lasting faults across restarts.

It is named after the boot, so a reboot forgets every fault and nodes may share a home folder.
Several exporters may write it, each seeing other GPUs, so a write merges with what is there.
Everything here can block, and runs off the sampler's thread.
"""

import os
import re
import time
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Annotated

import msgspec
from msgspec import Meta, Struct
from msgspec.structs import replace

from gpuvitals.util.files import read_file

VERSION = 1
MAX_GPUS = 128
_MAX_BYTES = 2**20
_KEPT_SECONDS = 180 * 86400  # For the files of other boots, which may be those of other nodes.

# Times are seconds since the boot. Stamps are the same on the kernel log's own clock.
_Time = Annotated[float, Meta(ge=-1e12, le=1e12)]
_Text = Annotated[str, Meta(max_length=256)]
_Code = Annotated[int, Meta(ge=0, le=9999)]
_Link = Annotated[int, Meta(ge=0, le=255)]
NEVER = -1e12


class HeldXid(Struct, frozen=True):
    at: _Time
    severity: _Text = ""
    stamp: _Time = NEVER


class GpuRecord(Struct, frozen=True):
    uuid: _Text = ""
    xids: Annotated[Mapping[_Code, HeldXid], Meta(max_length=256)] = {}
    reset_at: _Time = NEVER
    cleared_stamp: _Time = NEVER  # Of the last line that a reset has dealt with.
    reset_asked_at: _Time = NEVER  # When the driver was last seen to wait for a reset.
    energy_joules: Annotated[float, Meta(ge=0)] = 0.0
    energy_at: _Time = NEVER
    links_up: frozenset[_Link] = frozenset()

    def after_reset(self, at: float) -> "GpuRecord":
        at = max(at, self.reset_at)
        cleared = [xid.stamp for xid in self.xids.values() if xid.at <= at]
        stamp = max([self.cleared_stamp, *cleared])
        xids = {
            code: xid
            for code, xid in self.xids.items()
            if xid.at > at and not NEVER < xid.stamp <= stamp
        }
        return replace(self, xids=xids, reset_at=at, cleared_stamp=stamp)

    def merged_with(self, other: "GpuRecord") -> "GpuRecord":
        older, newer = sorted((other, self), key=lambda record: record.energy_at)
        by_time = sorted([*older.xids.items(), *newer.xids.items()], key=lambda pair: pair[1].at)
        same_gpu = newer.uuid in ("", older.uuid)
        return replace(
            newer,
            uuid=newer.uuid or older.uuid,
            xids=dict(by_time),
            cleared_stamp=max(older.cleared_stamp, newer.cleared_stamp),
            reset_asked_at=max(older.reset_asked_at, newer.reset_asked_at),
            links_up=newer.links_up | older.links_up if same_gpu else newer.links_up,
        ).after_reset(older.reset_at)


Records = dict[str, GpuRecord]  # By PCI address.


class _Header(Struct):
    version: int


class _File(_Header):
    gpus: Annotated[dict[_Text, GpuRecord], Meta(max_length=MAX_GPUS)]


class LaterVersionError(ValueError):
    """The file is that of a later release, and must be left as it is."""


def parse(data: bytes) -> Records:
    """Raises ValueError with the cause."""
    try:
        if (version := msgspec.json.decode(data, type=_Header).version) > VERSION:
            raise LaterVersionError(f"it has version {version}, and this release reads {VERSION}")
        return msgspec.json.decode(data, type=_File).gpus
    except (msgspec.DecodeError, RecursionError) as error:
        raise ValueError(str(error)) from None


def merge(ours: Records, theirs: Records) -> Records:
    both = {key: ours[key].merged_with(theirs[key]) for key in ours.keys() & theirs.keys()}
    return dict(list((ours | theirs | both).items())[:MAX_GPUS])


class FaultFile:
    def __init__(self, state_dir: str, procfs: str) -> None:
        self.path = Path(state_dir, "faults", f"{_boot_id(procfs)}.json")

    def load(self) -> Records:
        """Raises OSError or ValueError."""
        try:
            return parse(read_file(str(self.path), _MAX_BYTES))
        except (FileNotFoundError, NotADirectoryError):
            return {}

    def save(self, records: Records) -> None:
        """Raises OSError or LaterVersionError. A failure leaves the earlier file whole."""
        try:
            records = merge(records, self.load())
        except LaterVersionError:
            raise
        except ValueError:
            pass  # The file is damaged, and is replaced.
        self.path.parent.mkdir(parents=True, exist_ok=True)
        draft = self.path.with_suffix(f".{os.urandom(4).hex()}.new")
        try:
            draft.write_bytes(msgspec.json.encode(_File(VERSION, records)))
            draft.replace(self.path)
        finally:
            draft.unlink(missing_ok=True)
        for other in (*self.path.parent.glob("*.json"), *self.path.parent.glob("*.new")):
            with suppress(OSError):
                if time.time() - other.stat().st_mtime > _KEPT_SECONDS:
                    other.unlink()


def _boot_id(procfs: str) -> str:
    with suppress(OSError):
        text = read_file(f"{procfs}/sys/kernel/random/boot_id", 64).decode(errors="replace")
        if found := re.match(r"[\w-]+", text, re.ASCII):
            return found[0]
    return "unknown-boot"
