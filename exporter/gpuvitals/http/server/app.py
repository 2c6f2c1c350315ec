"""Serves a sampler's snapshots until SIGTERM or SIGINT."""

import asyncio
import gc
import logging
import signal
import socket
import sys
from collections.abc import Callable, Collection, Iterable
from contextlib import ExitStack, suppress

from gpuvitals import __version__
from gpuvitals.http.server.listener import Listener, bind
from gpuvitals.http.server.messages import JSON
from gpuvitals.http.server.protocol import HttpServer
from gpuvitals.http.server.rendering import Renderings
from gpuvitals.http.server.routes import Routes, catch_up
from gpuvitals.http.server.websocket import SnapshotFeed
from gpuvitals.sampling.sampler import Sampler
from gpuvitals.sampling.snapshot import Snapshot
from gpuvitals.settings import Settings
from gpuvitals.util.addresses import Address

_log = logging.getLogger(__name__)

# While one thread computes, another waits this long after each system call. Python's 5 ms would
# add up to seconds for a sample.
_SWITCH_INTERVAL = 0.001
_SECONDS_FOR_LAST_SAMPLE = 1.5


def serve(
    settings: Settings,
    sampler: Sampler,
    bind: Callable[[Address], socket.socket] = bind,
    stop_signals: Collection[int] = (signal.SIGTERM, signal.SIGINT),
    past: Iterable[Snapshot] = (),
) -> None:
    """Starts the sampler, and closes it at the end. Raises UsageError if it cannot listen.

    `past` fills the web UI's charts for the time before the first sample.
    """
    security = None
    if settings.web_config_file is not None:
        from gpuvitals.http.server.security import WebSecurity

        security = WebSecurity(settings.web_config_file)
    if settings.client_config_file:
        from gpuvitals.http.client_config import load_client_config

        load_client_config(settings.client_config_file)  # A wrong file stops start-up.
    context = security.ssl_context if security else None
    renderings = Renderings(settings, lambda: sampler.latest)

    async def latest_json() -> bytes:
        await catch_up(sampler)
        return await renderings.served_body(JSON)

    feed = SnapshotFeed(latest_json, settings.allowed_origins)
    sampler.rest_unless(lambda: bool(feed.clients))
    server = HttpServer(Routes(settings, sampler, renderings, past).handle, feed, security)
    with ExitStack() as stack:
        sockets = [stack.enter_context(bind(address)) for address in settings.listen_addresses]
        stack.enter_context(sampler)
        sys.setswitchinterval(_SWITCH_INTERVAL)
        gc.freeze()  # What start-up made lives on, so the collector need not visit it again.
        listener = Listener(server.serve, context)
        scheme = "https" if context else "http"
        asyncio.run(_run(listener, sockets, scheme, sampler, feed, stop_signals))


async def _run(
    listener: Listener,
    sockets: list[socket.socket],
    scheme: str,
    sampler: Sampler,
    feed: SnapshotFeed,
    stop_signals: Collection[int],
) -> None:
    loop = asyncio.get_running_loop()
    stopping = asyncio.Event()
    for number in stop_signals:
        loop.add_signal_handler(number, stopping.set)

    def on_snapshot(_: object) -> None:
        if feed.clients and not stopping.is_set():
            with suppress(RuntimeError):  # The loop has closed.
                loop.call_soon_threadsafe(feed.push)

    sampler.subscribe(on_snapshot)
    accepting = [loop.create_task(listener.accept_from(each)) for each in sockets]
    for each in sockets:
        address = Address(*each.getsockname()[:2])
        _log.info("gpuvitals %s listening on %s://%s", __version__, scheme, address)
    if sampler.latest.simulated:
        _log.warning("all data is simulated: nothing here was measured on this machine")
    await stopping.wait()
    _log.info("stopping")
    if feed.clients:
        with suppress(asyncio.TimeoutError):
            await asyncio.wait_for(_push_last_sample(sampler, feed), _SECONDS_FOR_LAST_SAMPLE)
    for number in stop_signals:  # The loop would close its wakeup socket before it did this.
        loop.remove_signal_handler(number)
    for task in accepting:
        task.cancel()


async def _push_last_sample(sampler: Sampler, feed: SnapshotFeed) -> None:
    """The exporter of `run` stops right after its job, before a sample has shown how that ended."""
    await asyncio.wrap_future(sampler.sample_now())
    await feed.flush()
