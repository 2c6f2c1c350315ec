"""Routes, and clients that misbehave, against a real exporter."""

import gzip
import http.client
import json
import socket
import struct
import sys
from contextlib import ExitStack

import jsonschema
import psutil
import pytest
from prometheus_client.openmetrics.parser import text_string_to_metric_families
from websockets.exceptions import ConnectionClosedOK, InvalidStatus
from websockets.sync.client import connect

from gpuvitals.http.server import limits
from tests.support.exporter import WEBSOCKET_UPGRADE, Exporter, fetch
from tests.support.standin import StandIn
from tests.support.tools import free_port
from tests.support.waiting import eventually

IMPATIENT = (
    sys.executable,
    "-c",
    "from gpuvitals.http.server import limits; from gpuvitals.cli.main import main\n"
    "limits.SECONDS_TO_SEND_REQUEST = limits.SECONDS_TO_TAKE_RESPONSE = limits.SECONDS_IDLE = 1\n"
    "main()",
)


@pytest.fixture(scope="module")
def standin(tmp_path_factory):
    return StandIn(tmp_path_factory.mktemp("driver"), board="h100-loaded")


@pytest.fixture(scope="module")
def exporter(standin):
    flags = ("--sample.interval=50ms", "--web.allow-origin=https://Grafana.example/")
    with Exporter(*flags, env=standin.env) as running:
        yield running
        assert "Traceback" not in running.log()


def raw(exporter, data=b""):
    client = socket.socket()
    client.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
    client.settimeout(30)
    client.connect(("127.0.0.1", exporter.port))
    client.sendall(data)
    return client


def websocket(exporter, path="/ws", **options):
    return connect(f"ws://{exporter.address}{path}", proxy=None, **options)


def connections(exporter):
    sockets = psutil.Process(exporter.process.pid).net_connections("tcp")
    return sum(each.status != psutil.CONN_LISTEN for each in sockets)


def test_one_connection_serves_each_format(exporter):
    client = http.client.HTTPConnection(exporter.address)

    def ask(path, method="GET", **headers):
        client.request(method, path, headers={k.replace("_", "-"): v for k, v in headers.items()})
        response = client.getresponse()
        return response, response.read()

    head, nothing = ask("/metrics", "HEAD")
    first_socket = client.sock
    assert (nothing, int(head.headers["Content-Length"]) > 0) == (b"", True)
    text, body = ask("/metrics?any=query")
    assert text.headers["Content-Type"] == "text/plain; version=0.0.4; charset=utf-8"
    assert b"gpuvitals_power_watts{" in body
    packed, body = ask("/metrics", Accept="application/openmetrics-text", Accept_Encoding="gzip")
    assert packed.headers["Content-Type"].startswith("application/openmetrics-text; version=1.0.0")
    families = text_string_to_metric_families(gzip.decompress(body).decode())
    assert "gpuvitals_energy_joules" in {family.name for family in families}
    assert ask("/nowhere")[0].status == 404
    assert ask("/ws")[0].status == 426
    assert client.sock is first_socket
    client.close()


def test_the_json_follows_its_published_schema(exporter):
    snapshot, schema = exporter.json(), exporter.json("/schema.json")

    jsonschema.Draft202012Validator.check_schema(schema)
    jsonschema.validate(snapshot, schema)
    assert snapshot.keys() == schema["properties"].keys()
    assert (
        snapshot["devices"][0].keys()
        == schema["properties"]["devices"]["items"]["properties"].keys()
    )
    assert (snapshot["cuda_latency_p50_us"], snapshot["cuda_latency_samples"]) == (0.0, 0)
    assert snapshot["simulated"] is False


@pytest.mark.parametrize(
    ("request_bytes", "status"),
    [
        (b"GET /health HTTP/1.0\r\n\r\n", 200),
        (b"GET http://x/health HTTP/1.1\r\nHost: x\r\n\r\n", 200),
        (b"GET http://[/ HTTP/1.1\r\nHost: x\r\n\r\n", 400),
        (b"GET /%ff%00?%=& HTTP/1.1\r\nHost: x\r\n\r\n", 404),
        (b"POST /metrics HTTP/1.1\r\nHost: x\r\nContent-Length: 0\r\n\r\n", 405),
        (b"GET /metrics HTTP/1.1\r\nHost: x\r\nContent-Length: 99999999999\r\n\r\n", 400),
        (b"HEAD /metrics HTTP/1.1\r\nHost: x\r\nContent-Length: 9\r\n\r\n", 400),
        (b"\x16\x03\x01\x02\x00\x01\x00\x01\xfc\x03\x03", 400),
        (b"GET / HTTP/1.1\r\nHost: " + b"x" * limits.MAX_REQUEST_BYTES, 431),
        (WEBSOCKET_UPGRADE.replace(b"13", b"8"), 400),
    ],
    ids=lambda value: str(value)[:30],
)
def test_an_odd_request_gets_a_status(exporter, request_bytes, status):
    with raw(exporter, request_bytes) as client:
        assert client.recv(12) == b"HTTP/1.1 %d" % status


@pytest.mark.parametrize("path", ["/ws", "/"])
def test_a_websocket_gets_each_snapshot(exporter, path):
    with websocket(exporter, path) as client:
        client.send("anything that a client says is ignored")
        assert client.ping().wait(30)
        frames = [client.recv(30) for _ in range(4)]

    times = [json.loads(frame)["last_update_ms"] for frame in frames]
    assert all(isinstance(frame, str) for frame in frames)
    assert times == sorted(set(times))


def test_a_websocket_gets_a_snapshot_at_once_and_a_last_one_with_its_goodbye(standin):
    with (
        Exporter("--sample.interval=1h", "--cuda.memory=off", env=standin.env) as exporter,
        websocket(exporter) as client,
    ):
        assert len(json.loads(client.recv(30))["devices"]) == 8
        standin.set(0, utilization=77)
        assert exporter.stop() == 0
        assert json.loads(client.recv(30))["devices"][0]["gpu_utilization_pct"] == 77
        with pytest.raises(ConnectionClosedOK, match="1001"):
            client.recv(30)


@pytest.mark.parametrize("origin", ["https://evil.example", "null", "http://127.0.0.1:1"])
def test_a_websocket_from_a_foreign_origin_is_refused(exporter, origin):
    with pytest.raises(InvalidStatus, match="403"):
        websocket(exporter, origin=origin)


def test_a_websocket_from_our_own_or_an_allowed_origin_is_accepted(exporter):
    behind_proxy = {"additional_headers": {"X-Forwarded-Host": "gpus.example"}}
    for origin, options in (
        (exporter.url, {}),
        ("https://grafana.example", {}),
        ("https://gpus.example", behind_proxy),
    ):
        with websocket(exporter, origin=origin, **options) as client:
            assert json.loads(client.recv(30))["devices"]


@pytest.mark.slow
def test_more_silent_clients_than_the_limit_hold_up_nobody(exporter):
    with ExitStack() as stack, websocket(exporter) as watcher:
        for _ in range(limits.MAX_CONNECTIONS + 50):
            stack.enter_context(raw(exporter, b"GET /metr"))
        assert exporter.metrics().value("gpuvitals_driver_up") == 1
        assert connections(exporter) <= limits.MAX_CONNECTIONS
        assert watcher.recv(30)
    eventually(lambda: connections(exporter) == 0)


@pytest.mark.slow
def test_websockets_are_limited_and_leave_room_for_scrapes(exporter):
    eventually(lambda: connections(exporter) == 0)
    with ExitStack() as stack:
        clients = [
            stack.enter_context(raw(exporter, WEBSOCKET_UPGRADE))
            for _ in range(limits.MAX_WEBSOCKETS)
        ]
        assert {client.recv(12) for client in clients} == {b"HTTP/1.1 101"}
        with pytest.raises(InvalidStatus, match="503"):
            websocket(exporter)
        assert exporter.metrics().value("gpuvitals_driver_up") == 1
        for client in clients:  # They vanish with a reset.
            client.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
    eventually(lambda: connections(exporter) == 0)


@pytest.mark.slow
def test_clients_that_stall_are_dropped_while_others_are_served(standin):
    scrape = b"GET /metrics HTTP/1.1\r\nHost: x\r\n\r\n"
    with (
        Exporter("--sample.interval=20ms", env=standin.env, program=IMPATIENT) as exporter,
        raw(exporter),
        raw(exporter, b"GET /metr"),
        raw(exporter, scrape),
        raw(exporter, scrape * 400),
        raw(exporter, WEBSOCKET_UPGRADE),
        websocket(exporter) as reader,
    ):
        eventually(lambda: reader.recv(30) and connections(exporter) == 1, interval=0)
        assert reader.recv(30)
        assert "Traceback" not in exporter.log()


@pytest.mark.slow
def test_it_listens_on_each_address(standin):
    if not socket.has_dualstack_ipv6():
        addresses = {"127.0.0.1": free_port(), "localhost": free_port()}
    else:
        addresses = {"127.0.0.1": free_port(), "[::1]": free_port()}
    flags = [f"--web.listen-address={host}:{port}" for host, port in addresses.items()]

    with Exporter(*flags, "--cuda.memory=off", env=standin.env):
        for host, port in addresses.items():
            assert fetch(f"http://{host}:{port}/health") == b"ok\n"
