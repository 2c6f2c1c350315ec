"""The part in the rendezvous of a process that should become a rank, and has not yet.

It opens no attempt and takes no rank's place. It only learns whether other ranks wait for the one
that it stands for, and if so, tells them on which node to look.
"""

from __future__ import annotations

from ..formats import roster
from . import identity
from .client import Membership, RendezvousClient, Store, candidates_of

_NOT_AWAITED = Membership("")


class CandidateClient(RendezvousClient):
    _longest_pause = 10.0

    def _poll_store(self, store: Store) -> bool:
        """Returns True once there is no more reason to ask."""
        attempt = self._latest_attempt(store)
        record = (store.get(f"{attempt}/job") or b"")[:128].decode("ascii", "replace")
        job_id, _, size = record.partition(" ")
        is_taken = store.get(f"{attempt}/ranks/{self._rank}") is not None
        if is_taken or size != str(self._world_size) or not identity.JOB_ID.fullmatch(job_id):
            was_awaited, self._joined = self._joined is not None, None
            self._announce(_NOT_AWAITED)
            # If it was taken from the first, this may be a restart whose attempt has yet to open.
            return is_taken and was_awaited
        entry, error = self._entry(store)
        if self._joined is None or self._joined.attempt != attempt:
            store.enrol(candidates_of(attempt), self._rank, self._owner, entry)
            self._joined = Membership(job_id, attempt, error)
        found = self._with_candidates(store, attempt, self._read_roster(store, attempt))
        self._announce(self._joined._replace(roster=roster.encode(found)))
        return False
