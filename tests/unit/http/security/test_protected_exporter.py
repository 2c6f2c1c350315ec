"""A real exporter with a web settings file, read by real clients."""

import base64
import http.client
import json
import socket
import ssl
import subprocess
from pathlib import Path

import pytest
from websockets.exceptions import InvalidStatus
from websockets.sync.client import connect

from gpuvitals.http.client import Client, FetchError
from tests.support.certificates import Authority, password_hash, write_yaml
from tests.support.exporter import GPUVITALS, Exporter
from tests.support.prometheus import Prometheus
from tests.support.waiting import eventually

pytestmark = pytest.mark.slow

LOGIN = {"Authorization": f"Basic {base64.b64encode(b'alice:secret').decode()}"}
PRIVATE = ["/", "/metrics", "/json", "/history", "/static/app.js", "/jobs/a", "/sd", "/nothing"]


class Protected(Exporter):
    """Wants TLS, a client certificate with the right name, and a password."""

    def __init__(self, folder):
        self.folder, self.authority = folder, Authority(folder)
        self.identity = self.authority.issue("client", "prometheus.example")
        self.context = self.authority.client_context(self.identity)
        self.settings = {
            "tls_server_config": {
                **self.authority.issue("server", "127.0.0.1")._asdict(),
                "client_auth_type": "RequireAndVerifyClientCert",
                "client_ca_file": self.authority.ca_file,
                "client_allowed_sans": ["prometheus.example"],
            },
            "basic_auth_users": {"alice": password_hash("secret")},
            "http_server_config": {"headers": {"Strict-Transport-Security": "max-age=60"}},
        }
        self.file = write_yaml(folder / "web.yml", self.settings)
        super().__init__(f"--web.config.file={self.file}", command="demo", ready=False)

    def __enter__(self):
        super().__enter__()
        eventually(lambda: self.ask("/ready").status == 200)
        return self

    def ask(self, path, context=None, headers=LOGIN):
        context = context or self.context
        connection = http.client.HTTPSConnection(self.address, context=context, timeout=30)
        try:
            connection.request("GET", path, headers=headers)
            response = connection.getresponse()
            response.read()
            return response
        finally:
            connection.close()

    def client_settings(self):
        return {
            "tls_config": {"ca_file": self.authority.ca_file, **self.identity._asdict()},
            "basic_auth": {"username": "alice", "password": "secret"},
        }


@pytest.fixture(scope="module")
def exporter(tmp_path_factory):
    with Protected(tmp_path_factory.mktemp("protected")) as exporter:
        yield exporter


def test_every_route_needs_both_the_certificate_and_the_password(exporter):
    anonymous = exporter.authority.client_context()
    misnamed = exporter.authority.client_context(exporter.authority.issue("laptop"))
    for path in PRIVATE:
        assert exporter.ask(path, anonymous).status == 403
        assert exporter.ask(path, misnamed).status == 403
        assert exporter.ask(path, headers={}).status == 401
    allowed = exporter.ask("/metrics")
    assert allowed.status == 200
    assert allowed.headers["Strict-Transport-Security"] == "max-age=60"


def test_a_kubelet_probe_needs_neither(exporter):
    for path in ("/health", "/ready"):
        assert exporter.ask(path, exporter.authority.client_context(), headers={}).status == 200


def test_a_certificate_from_another_authority_fails_the_handshake(exporter, tmp_path):
    forged = Authority(tmp_path).issue("client", "prometheus.example")
    with pytest.raises((ssl.SSLError, ConnectionError)):
        exporter.ask("/health", exporter.authority.client_context(forged))


def test_plain_http_gets_nothing(exporter):
    with pytest.raises(FetchError, match="may want https://"):
        Client().get(f"http://{exporter.address}", "/json", given_by_user=True, timeout=60)


@pytest.mark.parametrize("path", ["/ws", "/"])
def test_the_websocket_is_protected_alike(exporter, path):
    def first_frame(context, headers):
        url = f"wss://{exporter.address}{path}"
        with connect(url, ssl=context, additional_headers=headers, proxy=None) as websocket:
            return json.loads(websocket.recv(30))

    assert first_frame(exporter.context, LOGIN)["simulated"]
    with pytest.raises(InvalidStatus, match="401"):
        first_frame(exporter.context, {})
    with pytest.raises(InvalidStatus, match="403"):
        first_frame(exporter.authority.client_context(), LOGIN)


def test_prometheus_and_top_read_it_with_the_same_client_settings(exporter, tmp_path):
    settings = exporter.client_settings()
    targets = [{"targets": [exporter.address]}]
    scrape = {"job_name": "gpuvitals", "scheme": "https", "static_configs": targets, **settings}
    with Prometheus(tmp_path, config={"scrape_configs": [scrape]}) as prometheus:
        file = write_yaml(tmp_path / "client.yml", settings)
        top = [*GPUVITALS, "top", f"--url={exporter.url}", f"--client.config.file={file}"]
        assert "H100" in subprocess.run(top, capture_output=True, text=True, check=True).stdout
        eventually(lambda: len(prometheus.query("gpuvitals_gpu_info")) == 8)


def test_new_certificates_apply_at_once_and_end_old_sessions(tmp_path):
    def get_json(context, session=None):
        with (
            socket.create_connection(("127.0.0.1", exporter.port), timeout=30) as plain,
            context.wrap_socket(plain, server_hostname="127.0.0.1", session=session) as secured,
        ):
            login = f"Authorization: {LOGIN['Authorization']}"
            secured.sendall(f"GET /json HTTP/1.1\r\nHost: 127.0.0.1\r\n{login}\r\n\r\n".encode())
            if not secured.recv(100).startswith(b"HTTP/1.1 200"):
                raise ConnectionError
            return secured.getpeercert(), secured.session, secured.session_reused

    with Protected(tmp_path) as exporter:
        first, session, _ = get_json(exporter.context)
        assert get_json(exporter.context, session)[2], "sessions resume while nothing changes"

        (tmp_path / "server.key").write_text("half written")
        assert get_json(exporter.context)[0] == first
        assert "keeping the previous web settings" in exporter.log()

        exporter.authority.issue("server", "127.0.0.1")
        renewed, session, _ = get_json(exporter.context)
        assert renewed["serialNumber"] != first["serialNumber"]

        successor = Authority(tmp_path, "successor")
        client = exporter.authority.client_context(successor.issue("new", "prometheus.example"))
        Path(successor.ca_file).replace(exporter.authority.ca_file)
        get_json(client)
        with pytest.raises((ssl.SSLError, ConnectionError)):
            get_json(exporter.context, session)


@pytest.mark.parametrize("flag", ["--web.config.file", "--client.config.file"])
def test_a_misspelt_setting_stops_start_up(tmp_path, flag):
    file = write_yaml(tmp_path / "settings.yml", {"basic_auht": {"alice": "x"}})
    command = [*GPUVITALS, "demo", "--web.listen-address=127.0.0.1:0", f"{flag}={file}"]
    result = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert result.returncode == 2
    assert "line 1: basic_auht is not a setting" in result.stderr
    assert "listening" not in result.stderr
