"""Basic authentication against bcrypt hashes, at a bounded cost to the node."""

from __future__ import annotations

import asyncio
import base64
import hashlib
import os
import time
from collections import Counter
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor

import bcrypt

MAX_REMEMBERED = 256
MAX_WAITING = 16
MAX_WAITING_PER_PEER = 4
# After a wrong password the worker waits this many times as long as the check took, so that
# guessing takes at most a quarter of one core from the jobs on the node.
BACKOFF_FACTOR = 3
_BCRYPT_READS_BYTES = 72


class TooManyChecksError(Exception):
    """The queue of unchecked passwords is full."""


class PasswordChecker:
    """Checks on one thread and remembers the outcomes. Call it from one event loop."""

    def __init__(self) -> None:
        self._worker = ThreadPoolExecutor(max_workers=1, thread_name_prefix="bcrypt")
        self._key = os.urandom(32)
        # Right and wrong passwords are cached apart, so that guesses cannot evict Prometheus's.
        self._remembered: dict[bool, dict[bytes, None]] = {True: {}, False: {}}
        self._waiting: dict[bytes, asyncio.Future[bool]] = {}
        self._waiting_by_peer: Counter[str] = Counter()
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
            self._enqueue(digest, password, hashed, known, peer)
        return await asyncio.shield(self._waiting[digest])

    def _enqueue(
        self, digest: bytes, password: bytes, hashed: bytes, known: bool, peer: str
    ) -> None:
        if len(self._waiting) >= MAX_WAITING or self._waiting_by_peer[peer] >= MAX_WAITING_PER_PEER:
            raise TooManyChecksError

        def finish(check: asyncio.Future[bool]) -> None:
            del self._waiting[digest]
            self._waiting_by_peer -= Counter([peer])
            if not check.cancelled() and check.exception() is None:
                digests = self._remembered[check.result()]
                digests[digest] = None
                if len(digests) > MAX_REMEMBERED:
                    del digests[next(iter(digests))]

        loop = asyncio.get_running_loop()
        check = loop.run_in_executor(self._worker, self._check, password, hashed, known)
        check.add_done_callback(finish)
        self._waiting[digest] = check
        self._waiting_by_peer[peer] += 1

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
