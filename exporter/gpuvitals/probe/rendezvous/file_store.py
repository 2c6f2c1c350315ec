"""A store in a shared directory: a small file per key, which appears whole or not at all.

It lies beside PyTorch's FileStore, whose file must not gain a handle: the last one deletes it.
"""

from __future__ import annotations

import contextlib
import itertools
import os
import shutil
import stat

from ..formats.roster import MAX_BYTES, MAX_RANKS
from .target import FileTarget


class FileStore:
    def __init__(self, target: FileTarget, scope: str) -> None:
        inside = os.path.isdir(target.path)
        root = os.path.join(target.path, "gpuvitals") if inside else f"{target.path}.gpuvitals"
        with contextlib.suppress(FileExistsError):
            os.mkdir(root)  # Not its parents: a missing mount must be reported.
        self._folder = os.path.join(root, f"v1-{scope}")

    def close(self) -> None:
        """Nothing stays open between requests."""

    def get(self, key: str) -> bytes | None:
        flags = os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK
        try:
            descriptor = os.open(os.path.join(self._folder, key), flags)
        except FileNotFoundError:
            return None
        except OSError:
            if os.path.islink(os.path.join(self._folder, key)):
                return b""
            raise
        try:
            regular = stat.S_ISREG(os.fstat(descriptor).st_mode)
            return os.read(descriptor, MAX_BYTES + 1) if regular else b""
        finally:
            os.close(descriptor)

    def set(self, key: str, value: bytes) -> None:
        os.replace(self._write_temporary(key, value), os.path.join(self._folder, key))

    def claim(self, key: str, value: bytes) -> bytes:
        """Sets the key unless it is set, and returns what it then holds."""
        temporary = self._write_temporary(key, value)
        try:
            os.link(temporary, os.path.join(self._folder, key))  # Atomic on NFS too.
        except FileExistsError:
            return self.get(key) or b""
        finally:
            os.unlink(temporary)
        return value

    def enrol(self, attempt: int | str, rank: int, owner: bytes, entry: bytes) -> bool:
        """Adds the rank's entry, unless another process holds the rank in this attempt."""
        record = owner + b"\n" + entry
        return self.claim(f"{attempt}/ranks/{rank}", record) == record

    def entries(self, attempt: int | str) -> list[bytes]:
        with os.scandir(os.path.join(self._folder, f"{attempt}/ranks")) as listing:
            names = [file.name for file in itertools.islice(listing, 2 * MAX_RANKS)]
        records = (self.get(f"{attempt}/ranks/{name}") for name in names if name[0] != ".")
        return [record.rpartition(b"\n")[2] for record in records if record is not None]

    def forget(self, attempt: int) -> None:
        shutil.rmtree(os.path.join(self._folder, str(attempt)), ignore_errors=True)

    def _write_temporary(self, key: str, value: bytes) -> str:
        folder = os.path.dirname(os.path.join(self._folder, key))
        os.makedirs(folder, exist_ok=True)
        path = os.path.join(folder, f".{os.urandom(8).hex()}")
        with open(path, "xb") as file:
            file.write(value)
        return path
