"""A connection that is closed at an awkward moment costs no other client anything."""

import asyncio
import socket
import ssl
from contextlib import ExitStack, asynccontextmanager, suppress

import pytest

from gpuvitals.http.server import limits
from gpuvitals.http.server.listener import Listener, bind
from gpuvitals.http.server.messages import plain
from gpuvitals.http.server.protocol import HttpServer
from gpuvitals.util.addresses import Address
from tests.support.certificates import Authority

REQUEST = b"GET / HTTP/1.1\r\nHost: x\r\nConnection: close\r\n\r\n"


@asynccontextmanager
async def serving(addresses=1, context=None):
    """Gives the addresses, and the connections that have begun to be served."""
    served = []

    async def route(_):
        return plain(200, "ok")

    async def serve(connection):
        served.append(connection)
        await HttpServer(route, None, None).serve(connection)

    with ExitStack() as stack:
        listener = Listener(serve, context)
        sockets = [stack.enter_context(bind(Address("127.0.0.1", 0))) for _ in range(addresses)]
        accepting = [asyncio.create_task(listener.accept_from(each)) for each in sockets]
        try:
            yield [each.getsockname() for each in sockets], served
        finally:
            for task in accepting:
                task.cancel()
            await asyncio.wait(accepting)


def answer(client):
    with client.makefile("rb") as reply:
        return reply.read()


def test_a_crowded_server_keeps_a_scrapers_connection_but_not_another_exporters(monkeypatch):
    monkeypatch.setattr(limits, "MAX_CONNECTIONS_TO_KEEP_PEERS", 1)

    async def scenario(stack):
        kept = []
        async with serving() as ((address,), _):
            for agent in (b"gpuvitals", b"gpuvitals", b"Prometheus/3"):
                client = stack.enter_context(socket.create_connection(address, 10))
                client.sendall(b"GET / HTTP/1.1\r\nHost: x\r\nUser-Agent: %s\r\n\r\n" % agent)
                kept.append(b"Connection: close" not in await asyncio.to_thread(client.recv, 4096))
        return kept

    with ExitStack() as stack:
        assert asyncio.run(scenario(stack)) == [True, False, True]


def test_at_the_limit_a_scrape_on_each_of_two_addresses_is_answered(monkeypatch):
    monkeypatch.setattr(limits, "MAX_CONNECTIONS", 2)

    async def scenario(stack):
        def connect(address):
            return stack.enter_context(socket.create_connection(address, 10))

        async with serving(addresses=2) as (addresses, served):
            for address in addresses:
                connect(address)
            while len(served) < 2:
                await asyncio.sleep(0.01)
            clients = [connect(address) for address in addresses]
            for client in clients:
                client.sendall(REQUEST)
            return [await asyncio.to_thread(answer, client) for client in clients]

    with ExitStack() as stack:
        assert [reply[:12] for reply in asyncio.run(scenario(stack))] == [b"HTTP/1.1 200"] * 2


@pytest.mark.parametrize("turns", range(5))
def test_a_client_dropped_as_its_handshake_ends_does_not_hang_the_next(tmp_path, turns):
    authority = Authority(tmp_path)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(*authority.issue("x"))

    def secured(client, **options):
        return authority.client_context().wrap_socket(client, server_hostname="x", **options)

    def scrape(client, address):
        client.settimeout(10)
        client.connect(address)
        client.sendall(REQUEST)
        return answer(client)

    async def scenario(first, second):
        async with serving(context=context) as ((address,), served):
            first.connect(address)
            first.setblocking(False)
            while True:
                with suppress(ssl.SSLWantReadError):
                    first.do_handshake()
                    break
                await asyncio.sleep(0.01)
            for _ in range(turns):
                await asyncio.sleep(0)
            served[0].task.cancel()
            await asyncio.wait([served[0].task])
            return await asyncio.to_thread(scrape, second, address)

    # Both are made first, so that only the server can reuse the descriptor that it frees.
    with (
        secured(socket.socket(), do_handshake_on_connect=False) as first,
        secured(socket.socket()) as second,
    ):
        assert asyncio.run(scenario(first, second)).startswith(b"HTTP/1.1 200")


@pytest.mark.parametrize(
    ("request_bytes", "status"),
    [
        (b"POST / HTTP/1.1\r\nHost: x\r\nContent-Length: 50000\r\n\r\n" + b"x" * 50000, 405),
        (REQUEST.replace(b"x", b"x" * limits.MAX_REQUEST_BYTES), 431),
        (REQUEST.replace(b"x", b"x" * 3 * limits.MAX_REQUEST_BYTES), 431),
    ],
    ids=["body", "long", "longer"],
)
def test_a_refusal_arrives_whole_though_the_request_was_not_read(request_bytes, status):
    async def scenario():
        async with serving() as ((address,), _):
            with socket.create_connection(address, 10) as client:
                client.sendall(request_bytes)
                return await asyncio.to_thread(answer, client)

    assert asyncio.run(scenario()).startswith(b"HTTP/1.1 %d" % status)
