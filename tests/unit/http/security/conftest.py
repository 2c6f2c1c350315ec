import pytest

from tests.support.certificates import Authority


@pytest.fixture
def authority(tmp_path):
    """Leaves ca.crt, server.crt, server.key, client.crt and client.key in tmp_path."""
    authority = Authority(tmp_path)
    authority.server = authority.issue("server", "127.0.0.1", "localhost", "gpuvitals")
    authority.client = authority.issue("client", "prometheus.example")
    return authority
