"""Basic authentication against bcrypt hashes, at a bounded cost to the node."""

from __future__ import annotations

import asyncio
import base64
import hashlib
import os
import time
from collections import Counter
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial

import bcrypt

from gpuvitals.http.server.limits import MAX_CONNECTIONS

MAX_REMEMBERED = 256
MAX_WAITING = MAX_CONNECTIONS
# After a wrong password the worker waits this many times as long as the check took, so that
# guessing takes at most a quarter of one core from the jobs on the node.
BACKOFF_FACTOR = 3
_BCRYPT_READS_BYTES = 72


class TooManyChecksError(Exception):
    """The queue of unchecked passwords is full."""


@dataclass
class _Attempt:
    peer: str
    check: Callable[[], bool]
    outcome: asyncio.Future[bool | None]  # None if it was dropped unchecked.
    times_asked: int = 0


class PasswordChecker:
    """Checks on one thread and remembers the outcomes. Call it from one event loop.

    Addresses take turns. Many clients can share one address, so within it the password that was
    sent most often goes first: a real client repeats its password, and a guesser does not.
    """

    def __init__(self) -> None:
        self._worker = ThreadPoolExecutor(max_workers=1, thread_name_prefix="bcrypt")
        self._key = os.urandom(32)
        # Right and wrong passwords are cached apart, so that guesses cannot evict Prometheus's.
        self._remembered: dict[bool, dict[bytes, None]] = {True: {}, False: {}}
        self._waiting: dict[bytes, _Attempt] = {}  # In the order in which they came.
        self._checking: bytes | None = None
        self._turns: Counter[str] = Counter()  # Of the addresses that still wait.
        self._backoff = 0.0
        self._backoff_from = 0.0

    async def accepts(self, header: str, users: Mapping[str, bytes], peer: str) -> bool:
        credentials = _credentials(header)
        if credentials is None:
            return False
        user, password = credentials
        known = user in users
        # An unknown user costs a real check too, so that timing does not list the users.
        hashed = users[user] if known else next(iter(users.values()))
        attempt = repr((user, known, hashed, password)).encode()
        digest = hashlib.blake2b(attempt, key=self._key).digest()
        for outcome, digests in self._remembered.items():
            if digest in digests:
                return outcome
        if digest not in self._waiting:
            if len(self._waiting) >= MAX_WAITING:
                self._drop_one()
            check = partial(self._check, password, hashed, known)
            future = asyncio.get_running_loop().create_future()
            self._waiting[digest] = _Attempt(peer, check, future)
        waiting = self._waiting[digest]
        waiting.times_asked += 1
        self._start_next()
        if (accepted := await asyncio.shield(waiting.outcome)) is None:
            raise TooManyChecksError
        return accepted

    def _drop_one(self) -> None:
        """Drops the oldest of the least repeated passwords of the address with the most."""
        queued = {key: each for key, each in self._waiting.items() if key != self._checking}
        counts = Counter(each.peer for each in queued.values())
        digest = min(queued, key=lambda key: (-counts[queued[key].peer], queued[key].times_asked))
        self._waiting.pop(digest).outcome.set_result(None)

    def _start_next(self) -> None:
        waiting = self._waiting
        if self._checking is not None or not waiting:
            return
        digest = min(waiting, key=lambda k: (self._turns[waiting[k].peer], -waiting[k].times_asked))
        self._checking = digest
        self._turns[waiting[digest].peer] += 1
        check = asyncio.get_running_loop().run_in_executor(self._worker, waiting[digest].check)
        check.add_done_callback(partial(self._finish, digest))

    def _finish(self, digest: bytes, check: asyncio.Future[bool]) -> None:
        outcome, self._checking = self._waiting.pop(digest).outcome, None
        self._turns = Counter({e.peer: self._turns[e.peer] for e in self._waiting.values()})
        if error := check.exception():
            outcome.set_exception(error)
        else:
            outcome.set_result(check.result())
            digests = self._remembered[check.result()]
            digests[digest] = None
            if len(digests) > MAX_REMEMBERED:
                del digests[next(iter(digests))]
        self._start_next()

    def _check(self, password: bytes, hashed: bytes, known: bool) -> bool:
        time.sleep(max(0.0, self._backoff_from + self._backoff - time.monotonic()))
        started = time.thread_time()
        accepted = bcrypt.checkpw(password[:_BCRYPT_READS_BYTES], hashed) and known
        self._backoff = 0.0 if accepted else BACKOFF_FACTOR * (time.thread_time() - started)
        self._backoff_from = time.monotonic()
        return accepted


def _credentials(header: str) -> tuple[str, bytes] | None:
    scheme, _, encoded = header.partition(" ")
    if scheme.lower() != "basic":
        return None
    try:
        user, colon, password = base64.b64decode(encoded.strip(), validate=True).partition(b":")
        # bcrypt treats its key as a repeating C string: with a NUL, "a\0a" would pass for "a".
        return (user.decode(), password) if colon and b"\0" not in password else None
    except ValueError:
        return None
