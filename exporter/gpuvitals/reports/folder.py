"""The files of the reports. Each node writes its own for a job, so nodes may share the folder."""

from __future__ import annotations

import contextlib
import os
import re
import zlib
from collections.abc import Iterator
from typing import NamedTuple, TypeVar

import msgspec

from gpuvitals.json_api.report_records import REPORT_VERSION, ListedJobJson, ReportJson
from gpuvitals.util.files import read_file

MAX_REPORT_BYTES = 1 << 20
_LARGEST = 1e100
SUFFIX, TEMPORARY_SUFFIX = ".json", ".tmp"

_Record = TypeVar("_Record", ReportJson, ListedJobJson)


class UnusableReportError(Exception):
    """The file is no report that this release can read."""


class NewerReportError(UnusableReportError):
    pass


class File(NamedTuple):
    written_at: float
    name: str
    size: int


class _Version(msgspec.Struct):
    report_version: int


def file_name(job_id: str, host: str, uid: int) -> str:
    checksum = zlib.crc32(f"{job_id} {host}".encode(errors="replace"))
    return f"{name_prefix(job_id)}{uid}-{checksum:08x}{SUFFIX}"


def name_prefix(job_id: str) -> str:
    """A job's id comes from its page, so it can be any text."""
    return re.sub(r"[^A-Za-z0-9_.-]|^\.", "_", job_id) + "@"


class ReportFolder:
    """Every method may block, and raises OSError."""

    def __init__(self, state_dir: str) -> None:
        self._state_dir = state_dir
        self.path = os.path.join(state_dir, "reports")

    def path_of(self, name: str) -> str:
        return f"{self.path}/{name}"

    def names(self, suffix: str = SUFFIX) -> list[str]:
        try:
            return [name for name in os.listdir(self.path) if name.endswith(suffix) and "@" in name]
        except FileNotFoundError:
            return []

    def files(self, names: list[str]) -> list[File]:
        files = []
        for name in names:
            try:
                status = os.lstat(self.path_of(name))
            except FileNotFoundError:
                continue
            files.append(File(status.st_mtime, name, status.st_size))
        return files

    def read(self, name: str, record: type[_Record]) -> _Record:
        data = read_file(self.path_of(name), MAX_REPORT_BYTES + 1)
        try:
            report = msgspec.json.decode(data, type=record)
            if record is ReportJson:
                _check_numbers(msgspec.to_builtins(report))
        except (msgspec.MsgspecError, ValueError, RecursionError) as error:
            with contextlib.suppress(msgspec.MsgspecError, ValueError, RecursionError):
                _check_version(msgspec.json.decode(data, type=_Version).report_version)
            raise UnusableReportError(f"it is corrupt ({error})") from None
        _check_version(report.report_version)
        return report

    def read_each(
        self, names: list[str], record: type[_Record], skipped: list[str]
    ) -> Iterator[tuple[str, _Record]]:
        """Adds a line to `skipped` for each file that cannot be used."""
        for name in names:
            try:
                yield name, self.read(name, record)
            except FileNotFoundError:  # An exporter has just dropped it.
                pass
            except (OSError, UnusableReportError) as error:
                reason = getattr(error, "strerror", None) or error
                skipped.append(f"skipping {self.path_of(name)}: {reason}")

    def write(self, name: str, data: bytes) -> None:
        """A reader finds the old file or the new one, even after a kill or a loss of power."""
        os.makedirs(self._state_dir, 0o700, exist_ok=True)
        os.makedirs(self.path, exist_ok=True)
        temporary = self.path_of(f".{name}.{os.urandom(4).hex()}{TEMPORARY_SUFFIX}")
        try:
            with open(temporary, "xb") as file:
                file.write(data)
                file.flush()
                os.fsync(file.fileno())
            os.replace(temporary, self.path_of(name))
        except OSError:
            with contextlib.suppress(OSError):
                os.unlink(temporary)
            raise


def _check_numbers(value: object) -> None:
    """JSON has integers of any size, and the views would overflow on one."""
    if isinstance(value, dict | list | tuple):
        for item in value.values() if isinstance(value, dict) else value:
            _check_numbers(item)
    elif isinstance(value, int | float) and abs(value) > _LARGEST:
        raise ValueError("a number is impossible")


def _check_version(version: int | None) -> None:
    if version is None:
        raise UnusableReportError("it is corrupt (it has no report_version)")
    if version > REPORT_VERSION:
        raise NewerReportError(f"its version is {version}, which needs a newer gpuvitals")
