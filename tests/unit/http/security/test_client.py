import contextlib
import ipaddress
import socket
import socketserver
import ssl
import threading
import time

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpuvitals.http.client import Client, FetchError
from gpuvitals.http.endpoints import Endpoint, peer_objection
from gpuvitals.util.errors import UsageError
from tests.support.certificates import Authority, write_yaml

OK = b"HTTP/1.1 200 OK\r\n\r\n"
LOOPBACK = [ipaddress.ip_network("127.0.0.0/8")]
LOGIN = {"basic_auth": {"username": "alice", "password": "secret"}}


class Scripted(socketserver.ThreadingTCPServer):
    """Answers with `chunks`, and keeps each request and its client certificate."""

    def __init__(self, chunks, context):
        super().__init__(("127.0.0.1", 0), None)
        self.chunks, self.context = chunks, context
        self.requests, self.certificates = [], []
        self.address = f"127.0.0.1:{self.server_address[1]}"

    def finish_request(self, connection, _):
        with contextlib.suppress(OSError), contextlib.ExitStack() as stack:
            if self.context:
                secured = self.context.wrap_socket(connection, server_side=True)
                connection = stack.enter_context(secured)
                self.certificates.append(connection.getpeercert())
            self.requests.append(connection.recv(65536).decode("latin-1"))
            for chunk in self.chunks:
                connection.sendall(chunk)


@pytest.fixture
def serve():
    with contextlib.ExitStack() as stack:

        def start(chunks=(OK + b'{"a": 1}',), context=None):
            server = stack.enter_context(Scripted(chunks, context))
            threading.Thread(target=server.serve_forever, args=(0.01,)).start()
            stack.callback(server.shutdown)
            return server

        yield start


def failure(call, *args, **kwargs):
    with pytest.raises(FetchError) as raised:
        call(*args, **kwargs)
    assert str(raised.value).isprintable()
    return raised.value


def endless(first, chunk, pause=0):
    yield first
    while True:
        time.sleep(pause)
        yield chunk


def test_a_path_prefix_is_kept_and_proxies_are_ignored(serve, monkeypatch):
    server, proxy = serve(), serve()
    for name in ("http_proxy", "HTTP_PROXY", "all_proxy"):
        monkeypatch.setenv(name, f"http://{proxy.address}")
    assert Client().get(f"http://{server.address}/gpu/", "/json", given_by_user=True) == {"a": 1}
    assert server.requests[0].startswith("GET /gpu/json HTTP/1.1")
    assert not proxy.requests


def test_a_redirect_is_not_followed(serve):
    target = serve()
    server = serve([f"HTTP/1.1 302 Found\r\nLocation: http://{target.address}/\r\n\r\n".encode()])
    assert failure(Client().get, server.address, "/", given_by_user=True).status == 302
    assert not target.requests


def test_an_answer_that_trickles_meets_the_total_deadline(serve):
    server = serve(endless(OK, b" ", pause=0.02))
    error = failure(Client().get, server.address, "/", given_by_user=True, timeout=0.2)
    assert error.kind == "timeout"


def test_a_name_lookup_that_hangs_meets_the_deadline(monkeypatch):
    over = threading.Event()
    monkeypatch.setattr(socket, "getaddrinfo", lambda *_, **__: over.wait() and [])
    assert failure(Client().get_from_peer, "node.invalid:1", "/", timeout=0.05).kind == "timeout"
    over.set()


@pytest.mark.parametrize(
    "chunks",
    [
        endless(OK, b" " * 4096),
        endless(b"", b"HTTP/1.1 100 Continue\r\n\r\n" * 100),
        endless(b"HTTP/1.1 200 OK\r\n", b"a: b\r\n" * 100),
        [b"SSH-2.0-\x1b[31m\r\n\r\n"],
        [b"HTTP/1.1 200 OK\r\nContent-Length: 50\r\n\r\n{}"],
        [b"HTTP/1.1 200 OK\r\nContent-Length: 99999999999999999999\r\n\r\n{}"],
        [b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\nffffffffffffffffff\r\n{}"],
        [b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n-5\r\n{}"],
        [OK + b"<html>"],
        [OK + b"[NaN]"],
        [OK + b"[1e999]"],
        [OK + b"[" * 40_000],
    ],
)
def test_an_endless_or_malformed_answer_is_invalid(serve, chunks):
    address = serve(chunks).address
    error = failure(Client().get, address, "/", given_by_user=True, max_bytes=50_000, timeout=60)
    assert error.kind == "garbage"


def test_headers_that_trickle_meet_the_total_deadline(serve):
    server = serve(endless(b"HTTP/1.1 200 OK\r\na: ", b"b", pause=0.02))
    error = failure(Client().get, server.address, "/", given_by_user=True, timeout=0.2)
    assert error.kind == "timeout"


def test_a_closed_port_is_told_apart():
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{reserved.getsockname()[1]}"
        assert failure(Client().get, address, "/", given_by_user=False).kind == "refused"


def test_credentials_go_only_to_a_given_url_or_an_allowed_peer(serve, tmp_path, authority):
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(*authority.server)
    context.load_verify_locations(authority.ca_file)
    context.verify_mode = ssl.CERT_OPTIONAL
    server = serve([b"HTTP/1.1 200 OK\r\nContent-Length: 2\r\n\r\n{}"], context)
    tls = {"ca_file": authority.ca_file, **authority.client._asdict()}
    file = write_yaml(tmp_path / "client.yml", LOGIN | {"tls_config": tls})
    elsewhere = [ipaddress.ip_network("127.9.0.0/16")]

    Client(file).get(server.address, "/", given_by_user=True)
    Client(file, LOOPBACK).get_from_peer(server.address, "/", allow_loopback=True)
    Client(file, LOOPBACK).get(server.address, "/", given_by_user=False)
    Client(file, elsewhere).get_from_peer(server.address, "/", allow_loopback=True)
    Client(file).get_from_peer(server.address, "/", allow_loopback=True)

    expected = [True, True, False, False, False]
    assert ["Basic YWxpY2U6c2VjcmV0" in request for request in server.requests] == expected
    assert [bool(certificate) for certificate in server.certificates] == expected

    for wrong in ({"ca_file": Authority(tmp_path, "other").ca_file}, {"server_name": "other"}):
        write_yaml(file, LOGIN | {"tls_config": tls | wrong})
        assert failure(Client(file).get, server.address, "/", given_by_user=True).kind == "tls"
    assert len(server.requests) == len(expected)


def test_a_rotated_password_is_used_and_a_broken_file_is_not(serve, tmp_path):
    server, password = serve(), tmp_path / "password"
    password.write_text("old\n")
    login = {"basic_auth": {"username": "alice", "password_file": "password"}}
    client = Client(write_yaml(tmp_path / "client.yml", login))
    for contents in ("secret\n", ""):
        password.write_text(contents)
        client.get(server.address, "/", given_by_user=True)
        assert "Basic YWxpY2U6c2VjcmV0" in server.requests[-1]


@pytest.mark.parametrize("host", ["127.0.0.1", "localhost", "[::ffff:127.0.0.1]", "2130706433"])
def test_a_peer_is_judged_by_its_address_however_it_is_spelled(serve, host):
    server = serve()
    peer = f"{host}:{server.server_address[1]}"
    assert failure(Client().get_from_peer, peer, "/").kind == "forbidden"
    assert not server.requests


def test_a_peer_cannot_choose_the_path_or_scheme(serve):
    server = serve()
    for peer in (f"{server.address}/admin", f"http://{server.address}", f"{server.address}?a"):
        assert failure(Client().get_from_peer, peer, "/", allow_loopback=True).kind == "forbidden"
    assert not server.requests


def test_the_rule_for_peers_admits_only_single_routable_hosts():
    admitted = ["10.0.0.7", "192.0.2.1", "fd00::7", "2001:db8::1", "::1"]
    refused = ["169.254.0.1", "fe80::1", "fd00:ec2::254", "224.0.0.1", "0.0.0.0", "::", "240.0.0.1"]
    judged = {ip: peer_objection(ipaddress.ip_address(ip), True) for ip in admitted + refused}
    assert [ip for ip, objection in judged.items() if not objection] == admitted


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        ("node-a", "http://node-a:9477"),
        ("[::1]:80", "http://[::1]:80"),
        ("HTTPS://Proxy/gpu/", "https://proxy:443/gpu"),
    ],
)
def test_a_url_may_be_typed_loosely(typed, meant):
    assert str(Client().endpoint(typed)) == meant


@pytest.mark.parametrize(
    "url", ["", "ftp://a", "http://a:b@c", "a:0", "a:99999", "http://[", "a b"]
)
def test_a_wrong_url_is_a_usage_error(url):
    with pytest.raises(UsageError, match="--url is not usable"):
        Client().endpoint(url)


@given(st.lists(st.sampled_from([*"a1.:/[]%@?#\\é\n", "http://", "::1"])).map("".join))
def test_a_url_that_parses_means_the_same_when_printed(url):
    try:
        endpoint = Endpoint.parse(url)
    except ValueError:
        return
    assert Endpoint.parse(str(endpoint)) == endpoint
