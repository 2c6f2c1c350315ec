"""Whose turn it is, and whose time is up, with the server on the test's own event loop."""

import asyncio
import socket
from contextlib import asynccontextmanager

from websockets.frames import Frame, Opcode

from gpuvitals.http.server import limits
from gpuvitals.http.server.listener import Listener, bind
from gpuvitals.http.server.messages import plain
from gpuvitals.http.server.protocol import HttpServer
from gpuvitals.http.server.websocket import SnapshotFeed
from gpuvitals.util.addresses import Address
from tests.support.exporter import WEBSOCKET_UPGRADE

PING = b"\x89\xfd\0\0\0\0" + b"x" * 125


@asynccontextmanager
async def serving(feed, route=None):
    """Gives a function that connects a client, which has sent its argument."""
    clients = []

    def connect(data):
        clients.append(socket.create_connection(listening.getsockname()))
        clients[-1].sendall(data)
        clients[-1].setblocking(False)
        return clients[-1]

    with bind(Address("127.0.0.1", 0)) as listening:
        listener = Listener(HttpServer(route, feed, None).serve, None)
        accepting = asyncio.create_task(listener.accept_from(listening))
        try:
            yield connect
        finally:
            accepting.cancel()
            await asyncio.wait([accepting])
            for client in clients:
                client.close()


async def until(condition):
    while not condition():
        await asyncio.sleep(0.01)


def run(scenario):
    return asyncio.run(asyncio.wait_for(scenario(), 60))


def test_a_scrape_does_not_wait_for_another_clients_pipeline():
    paths = []

    async def route(request):
        paths.append(request.path)
        return plain(200, "ok")

    async def scenario():
        async with serving(None, route) as connect:
            connect(b"GET /health HTTP/1.1\r\nHost: x\r\n\r\n" * 200)
            connect(b"GET /metrics HTTP/1.1\r\nHost: x\r\n\r\n")
            await until(lambda: "/metrics" in paths)

    run(scenario)
    assert paths.index("/metrics") < 50


def test_a_websocket_that_caught_up_may_wait_long_for_the_next_sample(monkeypatch):
    snapshot = b" " * 2**23
    feed = SnapshotFeed(lambda: asyncio.sleep(0, snapshot), ())
    monkeypatch.setattr(limits, "SECONDS_TO_TAKE_RESPONSE", 3600)

    async def scenario():
        loop = asyncio.get_running_loop()
        async with serving(feed) as connect:
            client, received = connect(WEBSOCKET_UPGRADE), 0
            await until(lambda: feed.clients)
            (connection,) = feed.clients
            while received < len(snapshot) or connection.writer.transport.get_write_buffer_size():
                received += len(await loop.sock_recv(client, 2**20))

            later = loop.time() + 7200
            loop.time = lambda: later
            for _ in range(5):
                await asyncio.sleep(0)
            del loop.time
            assert feed.clients

    asyncio.run(scenario())


def test_a_slow_websocket_holds_no_copy_of_the_snapshot_and_its_pong_splits_no_frame():
    snapshot = b" " * 2**21
    feed = SnapshotFeed(lambda: asyncio.sleep(0, snapshot), ())

    async def scenario():
        async with serving(feed) as connect:
            client, received = connect(WEBSOCKET_UPGRADE), b""
            await until(lambda: feed.clients)
            (connection,) = feed.clients
            await until(connection.writer.transport.get_write_buffer_size)
            assert connection.writer.transport.get_write_buffer_size() < 2**17
            client.sendall(PING)
            while len(received) < len(snapshot) or b"x" * 125 not in received:
                received += await asyncio.get_running_loop().sock_recv(client, 2**20)
            return received.partition(b"\r\n\r\n")[2]

    text = Frame(Opcode.TEXT, snapshot).serialize(mask=False)
    assert run(scenario) == text + Frame(Opcode.PONG, b"x" * 125).serialize(mask=False)


def test_a_websocket_that_pings_and_never_reads_is_dropped(monkeypatch):
    feed = SnapshotFeed(lambda: asyncio.sleep(0, b"{}"), ())

    async def scenario():
        async with serving(feed) as connect:
            client = connect(WEBSOCKET_UPGRADE)
            await until(lambda: feed.clients)
            (connection,) = feed.clients
            while connection.writer.transport.get_write_buffer_size() < 2**15:
                await asyncio.get_running_loop().sock_sendall(client, PING * 20)
                await asyncio.sleep(0)

            monkeypatch.setattr(limits, "SECONDS_TO_TAKE_RESPONSE", 0.01)
            await until(lambda: feed.push() or not feed.clients)

    run(scenario)
