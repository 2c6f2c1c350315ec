"""One rank's part in the rendezvous.

The store holds numbered attempts, each with the job's id and a place for every rank. A rank
whose place is taken has been restarted, and opens the next attempt. (torchrun's restart count
will not do: it differs between nodes.)
"""

from __future__ import annotations

import base64
import contextlib
import os
import sys
import threading
import time
from collections.abc import Mapping
from typing import Any, Callable, NamedTuple, Union

from ..descriptors import above_standard_streams
from ..formats import roster
from . import addresses, identity
from .file_store import FileStore
from .target import (
    URL_VARIABLE,
    FileTarget,
    Target,
    TcpTarget,
    has_process_group,
    job_target,
    meeting_place,
    parse,
)
from .tcp_store import TcpStore

Store = Union[TcpStore, FileStore]

_TIMEOUT = 5.0
_PROVISIONAL_AFTER = 3.0  # seconds without a store before the rank is shown under a guessed id
_GIVE_UP_AFTER = 1800.0
_RECHECKS = (2.0, 10.0)  # A latecomer may show that a full attempt was an old one.
_EVERYONE_READS_UP_TO = 64  # ranks. In a larger job, rank 0 reads the entries for the others.
_MAX_ATTEMPTS_AHEAD = 100
_PROCESS = os.urandom(8).hex()  # Pids repeat between hosts and containers.


class Membership(NamedTuple):
    job_id: str
    attempt: int = 0
    error: str = ""
    roster: bytes = b""

    def as_note(self) -> dict[str, Any]:
        return {**self._asdict(), "roster": base64.b64encode(self.roster).decode()}


class RendezvousClient:
    _longest_pause = 30.0

    def __init__(
        self,
        rank: int,
        world_size: int,
        publish: Callable[[Membership], None],
        environ: Mapping[str, str] = os.environ,
        process: str = _PROCESS,
        future_target: Target | None = None,
    ) -> None:
        """`future_target` is the job's store, for a rank that is still joining its group."""
        self._rank, self._world_size, self._publish = rank, world_size, publish
        self._environ = dict(environ)
        self._owner = f"{os.getpid()}-{process}".encode()
        self._is_joining = future_target is not None
        self._job_target = future_target or job_target()
        self._cancelled = threading.Event()
        self._published: Membership | None = None
        self._joined: Membership | None = None
        self._place: tuple[Target, str] | None = None
        self._met = False
        self._dropped: set[str] = set()
        self._server: object = None

    def start(self) -> None:
        if self._world_size <= 1:
            self._announce(Membership(identity.job_id(self._environ, identity.digest(self._owner))))
            return
        try:
            threading.Thread(target=self._run, name="gpuvitals-rendezvous", daemon=True).start()
        except RuntimeError as error:
            self._announce(self._guess(str(error)))

    def cancel(self) -> None:
        self._cancelled.set()

    def _run(self) -> None:
        began = time.monotonic()
        rechecks = list(_RECHECKS)
        pause = 0.05 + self._world_size / 4000  # A large job spreads its requests out.
        while time.monotonic() - began < _GIVE_UP_AFTER:
            if self._try_poll(patient=time.monotonic() - began < _PROVISIONAL_AFTER):
                if not rechecks:
                    return
                pause = max(pause, rechecks.pop(0))
            if self._cancelled.wait(pause * (0.75 + os.urandom(1)[0] / 512)):
                return
            pause = min(pause * 1.3, max(self._longest_pause, pause))

    def _try_poll(self, patient: bool) -> bool:
        """Whether every rank is known."""
        target = None
        try:
            with above_standard_streams:  # Name look-ups and interface queries open sockets too.
                target, scope = self._choose_place()
                with contextlib.closing(self._open(target, scope)) as store:
                    complete = self._poll_store(store)
            self._met |= complete
            return complete
        except Exception as error:  # Whatever it is, it must not reach the job.
            if self._joined is None and not (patient and isinstance(error, OSError)):
                reason = (error.strerror if isinstance(error, OSError) else None) or str(error)
                self._announce(self._guess(f"{target}: {reason}" if target else reason))
            return False

    def _choose_place(self) -> tuple[Target, str]:
        """A rank that came before its process group moves to where the later ones went."""
        if self._place is None or not self._met:
            self._job_target = self._job_target or job_target()
            url = self._environ.get(URL_VARIABLE)
            target = (not url and self._job_target) or parse(url or "env://", self._environ)
            if self._place != (target, self._scope(target)):
                self._place, self._joined = (target, self._scope(target)), None
        return self._place

    def _open(self, target: Target, scope: str) -> Store:
        if isinstance(target, FileTarget):
            return FileStore(target, scope)
        try:
            return TcpStore(target, scope, _TIMEOUT)
        except ConnectionRefusedError:
            if self._rank == 0 and self._server is None and self._is_spare(target):
                self._server = _serve(target)
                above_standard_streams.__enter__()  # The server accepts connections from now on.
            raise

    def _job_ports(self) -> set[str]:
        own = self._job_target.port if isinstance(self._job_target, TcpTarget) else ""
        return {str(own), self._environ.get("MASTER_PORT", "").strip()}

    def _is_spare(self, target: TcpTarget) -> bool:
        """Only a job that has its store can be known not to need the port."""
        return self._job_target is not None and str(target.port) not in self._job_ports()

    def _scope(self, target: Target) -> str:
        """Keeps apart the jobs that are told to meet in one place."""
        if isinstance(target, TcpTarget) and str(target.port) in self._job_ports():
            return "job"
        master = (self._environ.get("MASTER_ADDR"), self._environ.get("MASTER_PORT"))
        own = self._job_target or master
        if target == own:
            return "job"
        return identity.digest(identity.launcher_id(self._environ), *map(str, own))

    def _poll_store(self, store: Store) -> bool:
        joined = self._joined
        if joined is None or self._latest_attempt(store) > joined.attempt:
            joined = self._joined = self._join(store)
            self._announce(joined)
        found = self._read_roster(store, joined.attempt)
        is_complete = found.size == self._world_size
        found = found if is_complete else self._with_candidates(store, joined.attempt, found)
        found = found._replace(dropped=found.dropped + len(self._dropped))
        self._announce(joined._replace(roster=roster.encode(found)))
        return is_complete

    def _with_candidates(self, store: Store, attempt: int, found: roster.Roster) -> roster.Roster:
        """Adds the nodes at which absent ranks are expected. A rank's own entry always wins."""
        if self._world_size > _EVERYONE_READS_UP_TO and self._rank != 0:
            return found
        try:
            expected = store.entries(candidates_of(attempt))
        except FileNotFoundError:
            return found
        known = [
            roster.entry(r, node.address, node.network) for node in found.nodes for r in node.ranks
        ]
        merged = roster.from_entries([*known, *expected], self._world_size)
        return merged._replace(dropped=found.dropped)

    def _latest_attempt(self, store: Store) -> int:
        text = store.get("latest")
        if text is not None and not (text.isdigit() and len(text) < 10):
            self._dropped.add("latest")
            return 0
        return int(text or 0)

    def _join(self, store: Store) -> Membership:
        entry, error = self._entry(store)
        first = self._latest_attempt(store)
        previous = ""
        for attempt in range(first, first + _MAX_ATTEMPTS_AHEAD):
            job_id, world_size = self._open_attempt(store, attempt, previous)
            if world_size == self._world_size and store.enrol(
                attempt, self._rank, self._owner, entry
            ):
                if attempt > first:
                    store.set("latest", b"%d" % attempt)
                    store.forget(attempt - 2)
                return Membership(job_id, attempt, error)
            # A process that a rank starts inherits its RANK, and must not pass for its restart.
            if job_id and not (self._is_joining or has_process_group()):
                raise FileExistsError(f"another process is rank {self._rank}")
            previous = job_id or previous
        raise ValueError("the store has no free place for this rank")

    def _entry(self, store: Store) -> tuple[bytes, str]:
        toward_master = store.local_host() if isinstance(store, TcpStore) else None
        try:
            address, error = addresses.exporter_address(self._environ, toward_master), ""
        except ValueError as problem:
            address, error = addresses.exporter_address({}, toward_master), str(problem)
        network = addresses.network_id() if addresses.is_loopback(address) else ""
        return roster.entry(self._rank, address, network), error

    def _open_attempt(self, store: Store, attempt: int, previous: str) -> tuple[str, int]:
        """The attempt's job id and world size, which the first rank to arrive decides."""
        # A server ends with its job, so there a taken place means a restart. Files outlast it.
        restarted = self._environ.get("TORCHELASTIC_RESTART_COUNT", "0") != "0"
        same_job = previous and (restarted or isinstance(store, TcpStore))
        job_id = previous if same_job else identity.job_id(self._environ, os.urandom(3).hex())
        record = store.claim(f"{attempt}/job", f"{job_id} {self._world_size}".encode())
        job_id, _, size = record[:128].decode("ascii", "replace").partition(" ")
        if not (identity.JOB_ID.fullmatch(job_id) and size.isdecimal()):
            self._dropped.add(f"{attempt}/job")
            return "", 0
        return job_id, int(size)

    def _read_roster(self, store: Store, attempt: int) -> roster.Roster:
        key = f"{attempt}/roster"
        large = self._world_size > _EVERYONE_READS_UP_TO
        if not large or self._rank == 0:
            found = roster.from_entries(store.entries(attempt), self._world_size)
            if large:
                store.set(key, roster.encode(found))
            return found
        data = store.get(key)
        try:
            return roster.Roster() if data is None else roster.decode(data, self._world_size)
        except ValueError:
            self._dropped.add(key)
            return roster.Roster()

    def _guess(self, error: str) -> Membership:
        """With no store, an id on which ranks that were started alike still agree."""
        place = self._job_target or meeting_place(None, None, self._environ)
        token = identity.digest(identity.launcher_id(self._environ), place, self._world_size)
        return Membership(identity.job_id(self._environ, token), error=error[:200])

    def _announce(self, membership: Membership) -> None:
        if membership != self._published and not self._cancelled.is_set():
            self._published = membership
            with contextlib.suppress(Exception):  # The page may be closing with the process.
                self._publish(membership)


def candidates_of(attempt: int) -> str:
    """Candidates enrol under this name, so that none can take the place of a rank."""
    return f"{attempt}/candidates"


def _serve(target: TcpTarget) -> object:
    """Hosts a store on a port that the user set aside for the rendezvous, if it is this host's."""
    addresses.own_address_of(target.host)
    store_class = sys.modules["torch.distributed"].TCPStore
    return store_class(target.host, target.port, is_master=True, wait_for_workers=False)
