"""The client keeps its connections, within bounds."""

import contextlib
import ipaddress
import json
import ssl
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from gpuvitals.http import client, connections
from gpuvitals.http.client import Client, FetchError
from tests.support.certificates import write_yaml


class Echo(BaseHTTPRequestHandler):
    """Answers with the path, the client's port and whether it showed a certificate."""

    protocol_version = "HTTP/1.1"
    wbufsize = -1

    def do_GET(self):
        self.server.paths.append(self.path)
        self.close_connection = self.path in ("/then-close", "/hang-up")
        if self.path == "/hang-up":
            return
        if self.path == "/slow":
            time.sleep(0.3)
        identified = isinstance(self.request, ssl.SSLSocket) and bool(self.request.getpeercert())
        body = json.dumps([self.path, self.client_address[1], identified]).encode()
        self.send_response_only(200)
        self.send_header("Content-Length", len(body))
        self.end_headers()
        self.wfile.write(body)

    def handle(self):
        with contextlib.suppress(OSError):
            super().handle()
        self.server.closed.set()


@pytest.fixture
def serve(monkeypatch):
    pool = connections.ConnectionPool()
    for module in (client, connections):
        monkeypatch.setattr(module, "POOL", pool)
    with contextlib.ExitStack() as stack:

        def start(context=None):
            server = stack.enter_context(ThreadingHTTPServer(("127.0.0.1", 0), Echo))
            if context:
                server.socket = context.wrap_socket(server.socket, server_side=True)
            server.paths, server.closed = [], threading.Event()
            threading.Thread(target=server.serve_forever, args=(0.01,)).start()
            stack.callback(server.shutdown)
            return server

        yield start


def ask(server, path="/", asker=None, **limits):
    address = f"127.0.0.1:{server.server_port}"
    return (asker or Client()).get_from_peer(address, path, allow_loopback=True, **limits)


def test_one_connection_serves_many_requests_each_with_its_own_limit(serve):
    server = serve()
    assert len({ask(server, max_bytes=100)[1] for _ in range(5)}) == 1


def test_a_stale_connection_is_replaced(serve):
    server = serve()
    ask(server, "/then-close")
    assert server.closed.wait(10)
    assert ask(server, "/again")[0] == "/again"


def test_a_request_is_retried_only_once(serve):
    server = serve()
    ask(server)
    with pytest.raises(FetchError, match="hung up"):
        ask(server, "/hang-up")
    assert server.paths == ["/", "/hang-up", "/hang-up"]


def test_a_late_answer_is_not_retried_or_taken_for_the_next(serve):
    server = serve()
    ask(server)
    with pytest.raises(FetchError, match="did not answer"):
        ask(server, "/slow", timeout=0.1)
    assert ask(server, "/next")[0] == "/next"
    assert server.paths.count("/slow") == 1


def test_each_thread_gets_its_own_answer(serve):
    server, paths = serve(), [f"/{number}" for number in range(100)]
    with ThreadPoolExecutor(4) as threads:
        assert list(threads.map(lambda path: ask(server, path)[0], paths)) == paths


def test_past_the_limit_the_first_connections_stay(serve, monkeypatch):
    monkeypatch.setattr(connections, "MAX_KEPT", 2)
    servers = [serve() for _ in range(3)]
    first, second = ([ask(server)[1] for server in servers] for _ in range(2))
    assert first[:2] == second[:2]
    assert servers[2].closed.wait(10)


def test_an_unused_connection_is_closed(serve, monkeypatch):
    monkeypatch.setattr(connections, "SWEEP_SECONDS", 0.05)
    server = serve()
    ask(server)
    assert server.closed.wait(10)


def test_a_connection_with_a_certificate_serves_no_untrusted_request(serve, tmp_path, authority):
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(*authority.server)
    context.load_verify_locations(authority.ca_file)
    context.verify_mode = ssl.CERT_OPTIONAL
    server = serve(context)
    tls = {"ca_file": authority.ca_file, **authority.client._asdict()}
    file = write_yaml(tmp_path / "client.yml", {"tls_config": tls})
    asker = Client(file, [ipaddress.ip_network("127.0.0.0/8")])
    trusted = ask(server, asker=asker)
    untrusted = asker.get(f"127.0.0.1:{server.server_port}", "/", given_by_user=False)
    assert (trusted[2], untrusted[2]) == (True, False)
    assert ask(server, asker=asker) == trusted
