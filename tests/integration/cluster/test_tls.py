"""The chart with TLS, client certificates and passwords on."""

import base64
import http.client
from pathlib import Path

import pytest
import yaml

from tests.integration.cluster.node import NETWORK, until
from tests.integration.cluster.release import Release
from tests.support.certificates import Authority, password_hash

PASSWORD = {"Authorization": f"Basic {base64.b64encode(b'prometheus:secret').decode()}"}


def store_secret(node, name, files):
    secret = {"apiVersion": "v1", "kind": "Secret", "metadata": {"name": name}, "stringData": files}
    node.apply(secret, namespace="variants")


def store_certificate(node, authority, address):
    certificate, key = (Path(file).read_text() for file in authority.issue("server", address))
    files = {"tls.crt": certificate, "tls.key": key, "ca.crt": Path(authority.ca_file).read_text()}
    store_secret(node, "tls", files)


@pytest.fixture(scope="module")
def authority(tmp_path_factory):
    return Authority(tmp_path_factory.mktemp("authority"))


@pytest.fixture(scope="module")
def protected(node, driver, authority):
    store_certificate(node, authority, "first.invalid")
    client = {"basic_auth": {"username": "prometheus", "password_file": "password"}}
    store_secret(node, "client", {"client.yml": yaml.safe_dump(client), "password": "secret"})
    release = Release(
        node,
        driver,
        "protected",
        "variants",
        profile="device-only",  # As non-root, the Secrets are hardest to read.
        tls={"secretName": "tls", "requireClientCertificate": True},
        basicAuthUsers={"prometheus": password_hash("secret")},
        peers={"clientConfigSecretName": "client", "allow": [NETWORK]},
        livenessProbe={"periodSeconds": 1, "failureThreshold": 60},
    )
    yield release.install().wait()
    release.uninstall()


def request(release, authority, identity=None, headers=None):
    """The status of /metrics, and the name on the server's certificate."""
    context = authority.client_context(identity)
    context.check_hostname = False
    with release.node.sandbox.network():
        connection = http.client.HTTPSConnection(release.address, context=context, timeout=30)
        connection.connect()
    try:
        [(_, name)] = connection.sock.getpeercert()["subjectAltName"]
        connection.request("GET", "/metrics", headers=headers or {})
        return connection.getresponse().status, name
    finally:
        connection.close()


def test_both_probes_pass(node, protected):
    def successes():
        counts = node.kubectl("get", "--raw=/api/v1/nodes/gpu-node/proxy/metrics/probes")
        pod = protected.pod["metadata"]["name"]
        return [line for line in counts.splitlines() if pod in line and "successful" in line]

    for probe in ("Liveness", "Readiness"):
        until(lambda probe=probe: any(probe in line for line in successes()))


def test_metrics_need_both_a_certificate_and_a_password(protected, authority):
    client = authority.issue("client")
    assert request(protected, authority, client, PASSWORD)[0] == 200
    assert request(protected, authority, client)[0] == 401
    assert request(protected, authority, None, PASSWORD)[0] == 403


def test_a_renewed_secret_is_served_without_a_restart(node, protected, authority):
    assert request(protected, authority)[1] == "first.invalid"
    store_certificate(node, authority, "second.invalid")
    until(lambda: request(protected, authority)[1] == "second.invalid")
    assert protected.restarts() == 0
