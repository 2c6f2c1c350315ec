"""Configuration files that the first release loads still load, however they were saved."""

import base64
import ssl
from pathlib import Path

import pytest

from gpuvitals.http.client_config import load_client_config
from gpuvitals.http.config_file import read_settings
from gpuvitals.http.server.web_config import parse_web_config


@pytest.fixture(params=["utf-8", "utf-8-sig", "utf-16"])
def folder(request, tmp_path, authority):
    """Holds the samples and every file that they name, in one encoding and with CRLF."""
    files = [*Path(__file__).with_name("released").glob("*.yml"), *tmp_path.iterdir()]
    texts = {file.name: file.read_text(encoding="utf-8") for file in files}
    texts["password"] = "sésame\n"
    texts["ca.crt"] = f"# Főtanúsítvány\n\N{BYTE ORDER MARK}{texts['ca.crt']}"
    for name, text in texts.items():
        (tmp_path / name).write_text(text, encoding=request.param, newline="\r\n")
    return tmp_path


def test_a_released_web_configuration_loads(folder):
    config = parse_web_config(read_settings(folder / "web.yml"))
    assert config.context.minimum_version == ssl.TLSVersion.TLSv1_3
    assert config.context.cert_store_stats()["x509_ca"] == 1
    assert config.allowed_sans == {"prometheus.example"}
    assert config.headers == {"X-Frame-Options": "deny"}
    assert (config.rate_limit.interval, config.rate_limit.burst) == (pytest.approx(1.5005), 20)
    assert list(config.users) == ["zoë"]


def test_a_released_client_configuration_loads(folder):
    config = load_client_config(folder / "client.yml")
    assert base64.b64decode(config.authorization.removeprefix("Basic ")).decode() == "007:sésame"
    assert config.server_name == "gpuvitals"
    assert config.contexts[True].cert_store_stats()["x509_ca"] == 1
