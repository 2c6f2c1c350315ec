"""Asks other exporters, on threads of its own, and says what to do about one that fails."""

from __future__ import annotations

import logging
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import msgspec

from gpuvitals.http.client import Client, FetchError
from gpuvitals.jobs.peers import relayed, report
from gpuvitals.jobs.peers.model import Problem
from gpuvitals.probe.formats.roster import Node
from gpuvitals.probe.rendezvous.addresses import is_loopback
from gpuvitals.settings import Settings

TIMEOUT = 2.0
THREADS = 16

_LISTEN = (
    "start gpuvitals on that node with --web.listen-address :PORT (the default is loopback "
    "only), and set --web.advertise-address if other nodes reach it by another address"
)
_REMEDIES = {
    "refused": _LISTEN,
    "timeout": "check that the node is up, and that no firewall blocks the port",
    "unreachable": "check that the node is up, and the route to it",
    "tls": "give every exporter a --client.config.file whose tls_config trusts the others",
    "status": "give every exporter --client.config.file and --peers.allow for the job's network",
    "forbidden": _LISTEN,
    "garbage": "run the same version of gpuvitals on every node",
}
_NO_PAGES = "check that it sees the job's pages (GPUVITALS_PAGE_DIR, or the host's /proc)"

log = logging.getLogger(__name__)


class Question(NamedTuple):
    job_id: str
    attempt: int
    asking_rank: int
    loopback_network: str | None
    section: bool = False  # Whether it passes between a relay and the gatherer.


class PeerError(Exception):
    def __init__(self, problem: Problem) -> None:
        super().__init__(problem.reason)
        self.problem = problem


def client_for(settings: Settings) -> Client:
    return Client(settings.client_config_file, settings.peers_allow)


class Fetcher:
    """Each job has its own fetcher, so that one job's dead nodes delay no other's verdict."""

    def __init__(self, client: Client) -> None:
        self._client = client
        self.pool = ThreadPoolExecutor(THREADS, "peers")
        self._closed = threading.Event()

    def ask(
        self, node: Node, question: Question, detail: bool = False
    ) -> tuple[report.Report, Any]:
        """Blocks for the node's report, and the JSON that it came in. Raises PeerError."""
        same_network = node.network == question.loopback_network
        if is_loopback(node.address) and not same_network:
            reason = "its exporter listens on the loopback of another host or network namespace"
            raise PeerError(Problem("loopback", reason, _LISTEN))
        try:
            value = self._client.get_from_peer(
                node.address,
                report.request_path(
                    question.job_id, question.asking_rank, detail, question.section
                ),
                allow_loopback=same_network,
                timeout=TIMEOUT,
                max_bytes=relayed.MAX_BYTES if question.section else report.MAX_BYTES,
                parse=relayed.parse if question.section else msgspec.json.decode,
            )
            return report.decode(value, question.job_id, question.attempt, node.ranks), value
        except FetchError as error:
            if error.status == 404:
                problem = Problem("absent", "its exporter does not have the job", _NO_PAGES)
            else:
                problem = Problem(error.kind, str(error), _REMEDIES[error.kind])
        except report.OtherAttemptError:
            problem = Problem("absent", "the job is restarting", "wait for its ranks to start")
        except ValueError as error:
            problem = garbage(error)
        raise PeerError(problem)

    def later(self, delay: float, tasks: list[Callable[[], None]]) -> None:
        def submit() -> None:
            if self._closed.wait(delay):
                return
            try:
                for task in tasks:
                    self.pool.submit(_logged, task)
            except RuntimeError:  # Closed meanwhile.
                return

        threading.Thread(target=submit, name="peers-timer", daemon=True).start()

    def in_own_thread(self, task: Callable[[], None]) -> None:
        """Runs a task that must not queue behind slow peers."""
        threading.Thread(target=_logged, args=(task,), name="verdict", daemon=True).start()

    def close(self) -> None:
        self._closed.set()
        self.pool.shutdown(wait=False, cancel_futures=True)


def garbage(error: ValueError) -> Problem:
    return Problem("garbage", f"its answer was dropped: {error}", _REMEDIES["garbage"])


def _logged(task: Callable[[], None]) -> None:
    try:
        task()
    except Exception:
        log.exception("the peer exchange failed")
