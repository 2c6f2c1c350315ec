"""Finds and reads the dumps in a folder. torch names each with a prefix and the rank."""

from __future__ import annotations

import os
import re
import stat
from collections.abc import Iterator
from typing import Annotated, Any

from msgspec import Meta, MsgspecError, Struct, convert, json

from gpuvitals.jobs.flight_recorder import plain_pickle
from gpuvitals.jobs.verdicts.state import Count
from gpuvitals.probe.formats.roster import MAX_RANKS
from gpuvitals.util.errors import UsageError
from gpuvitals.util.text import printable

MAX_BYTES = 64 << 20
_MAX_ENTRIES = 200_000
_MAX_GROUPS = 4096
_NAME = re.compile(r"(?P<prefix>.*?)(?P<rank>\d{1,9})(?P<suffix>\.json|\.pkl|\.pickle)?", re.ASCII)
_Number = Annotated[int, Meta(ge=-1, le=2**63 - 1)]


class Entry(Struct):
    """One collective, send or receive. A pickle can repeat a large value for free, so those that
    may be large stay unchecked until they are needed."""

    pg_id: Count
    process_group: tuple[str, str]  # Its name and its description.
    collective_seq_id: Count
    profiling_name: str
    state: str = ""
    p2p_seq_id: Count = 0
    is_p2p: bool = False
    retired: bool = False
    input_sizes: Any = None
    input_dtypes: Any = None
    frames: Any = None


class GroupConfig(Struct):
    desc: str = ""
    ranks: str = "[]"


class GroupStatus(Struct):
    last_enqueued_collective: _Number
    last_completed_collective: _Number
    last_started_collective: _Number = -1


class Dump(Struct):
    version: str
    pg_config: Annotated[dict[str, GroupConfig], Meta(max_length=_MAX_GROUPS)]  # By name.
    pg_status: Annotated[dict[str, GroupStatus], Meta(max_length=_MAX_GROUPS)] = {}  # By `pg_id`.
    entries: Annotated[list[Entry], Meta(max_length=_MAX_ENTRIES)] = []


def read_dumps(folder: str) -> Iterator[tuple[int, Dump]]:
    """Yields each rank and its dump. Raises UsageError, which names the file and the reason."""
    for rank, name in sorted(_files_by_rank(folder).items()):
        path = os.path.join(folder, name)
        try:
            dump = _parse(_read(path))
        except (OSError, ValueError, MsgspecError, RecursionError) as error:
            reason = printable(getattr(error, "strerror", None) or str(error))
            raise UsageError(f"cannot read {printable(path, 512)} as a dump: {reason}") from None
        yield rank, dump


def _files_by_rank(folder: str) -> dict[int, str]:
    shown = printable(folder, 512)
    try:
        names = [found for found in map(_NAME.fullmatch, os.listdir(folder)) if found]
    except OSError as error:
        raise UsageError(f"cannot list {shown}: {error.strerror}") from None
    if not names:
        raise UsageError(
            f"{shown} has no dump: each file's name must end in its rank, as torch's do when a job "
            "with TORCH_NCCL_DUMP_ON_TIMEOUT=1 times out"
        )
    if len(prefixes := sorted({found["prefix"] for found in names})) > 1:
        examples = printable(" and ".join(f"{prefix}N" for prefix in prefixes[:2]))
        raise UsageError(f"{shown} has files named {examples}: keep only one job's dumps in it")
    if (highest := max(int(found["rank"]) for found in names)) >= MAX_RANKS:
        raise UsageError(
            f"{shown} has a dump of rank {highest}, and the limit is {MAX_RANKS} ranks"
        )
    # Where a dump has also been converted, torch's own file comes last and is the one that counts.
    names.sort(key=lambda found: found["suffix"] != ".json")
    return {int(found["rank"]): found[0] for found in names}


def _read(path: str) -> bytes:
    with open(os.open(path, os.O_RDONLY | os.O_NONBLOCK | os.O_NOCTTY), "rb") as file:
        if not stat.S_ISREG(os.fstat(file.fileno()).st_mode):
            raise ValueError("it is not a regular file")
        data = file.read(MAX_BYTES + 1)
    if len(data) > MAX_BYTES:
        raise ValueError(f"it is larger than {MAX_BYTES >> 20} MiB")
    if not data:
        raise ValueError("it is empty; move it away to judge the job by the other ranks")
    return data


def _parse(data: bytes) -> Dump:
    value = plain_pickle.loads(data) if data.startswith(b"\x80") else _json(data)
    dump = convert(value, Dump, strict=False)  # torch's JSON has its numbers as text.
    if not dump.version.startswith("2."):
        raise ValueError(f"its format is version {dump.version[:16]}, and only 2.x is known")
    return dump


def _json(data: bytes) -> Any:
    if not data.lstrip().startswith(b"{"):
        raise ValueError("it is neither a pickle nor JSON")
    return json.decode(data)
