import base64
import os
import ssl

import pytest
from cryptography.hazmat.primitives import serialization
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from gpuvitals.http.client_config import load_client_config
from gpuvitals.http.config_file import read_settings
from gpuvitals.http.server.web_config import RateLimit, parse_web_config
from gpuvitals.util.errors import UsageError
from tests.support.certificates import Authority, password_hash, write_yaml

HASH = password_hash("secret")
USERS = f"basic_auth_users:\n  alice: {HASH}\n"
TLS = "tls_server_config:\n  cert_file: server.crt\n  key_file: server.key\n"
MUTUAL = TLS + "  client_auth_type: RequireAndVerifyClientCert\n  client_ca_file: ca.crt\n"
EVERYTHING = (
    MUTUAL
    + """\
  client_allowed_sans: [prometheus.example, "0:0::1"]
  min_version: TLS12
  max_version: TLS13
  cipher_suites: [TLS_ECDHE_ECDSA_WITH_AES_128_GCM_SHA256]
  prefer_server_cipher_suites: true
  curve_preferences: [X25519, CurveP256]
http_server_config:
  http2: false
  headers: {X-Frame-Options: deny}
rate_limit: {interval: 1m30s, burst: 20}
"""
    + USERS
)
CLIENT = """\
basic_auth: {username: alice, password: 012345}
tls_config:
  ca_file: ca.crt
  cert_file: client.crt
  key_file: client.key
  server_name: gpuvitals
"""
fuzz = settings(max_examples=60, suppress_health_check=[HealthCheck.function_scoped_fixture])


def load_web_config(path):
    return parse_web_config(read_settings(path))


@pytest.fixture
def file(tmp_path, authority):
    def write(contents):
        path = tmp_path / "settings.yml"
        path.write_bytes(contents.encode() if isinstance(contents, str) else contents)
        return path

    return write


@pytest.mark.parametrize(
    "saved",
    [
        EVERYTHING,
        EVERYTHING.replace("\n", "\r\n").encode("utf-8-sig"),
        EVERYTHING.encode("utf-16"),
        f"---\n{EVERYTHING}---\n",
    ],
    ids=["plain", "notepad", "utf-16", "document markers"],
)
def test_every_web_setting_is_read_with_paths_relative_to_the_file(file, saved):
    config = load_web_config(file(saved))
    older = [c["name"] for c in config.context.get_ciphers() if c["protocol"] != "TLSv1.3"]
    assert older == ["ECDHE-ECDSA-AES128-GCM-SHA256"]
    assert config.requires_certificate
    assert config.allowed_sans == {"prometheus.example", "::1"}
    assert config.users == {"alice": HASH.encode()}
    assert config.headers == {"X-Frame-Options": "deny"}
    assert config.rate_limit == RateLimit(90, 20)


def test_the_systems_authorities_check_clients_only_if_none_is_named(
    file, authority, tmp_path, monkeypatch, caplog
):
    def trusted(text):
        context = load_web_config(file(text)).context
        return [ca["serialNumber"] for ca in context.get_ca_certs()]

    own = trusted(MUTUAL)
    monkeypatch.setenv("SSL_CERT_FILE", str(Authority(tmp_path, "system").ca_file))
    assert (trusted(MUTUAL), caplog.text) == (own, "")
    (system,) = trusted(TLS + "  client_auth_type: RequireAndVerifyClientCert\n")
    assert [system] != own
    assert "any CA that this system trusts" in caplog.text


def test_certificates_may_be_inline_and_old_tls_is_never_spoken(tmp_path, authority):
    inline = {"cert": "server.crt", "key": "server.key", "client_ca": "ca.crt"}
    section = {key: (tmp_path / name).read_text() for key, name in inline.items()}
    section |= {"client_auth_type": "VerifyClientCertIfGiven", "min_version": "TLS10"}
    config = load_web_config(write_yaml(tmp_path / "web.yml", {"tls_server_config": section}))
    assert config.context.cert_store_stats()["x509_ca"] == 1
    assert config.context.minimum_version == ssl.TLSVersion.TLSv1_2
    assert not config.requires_certificate


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        ("", "sets nothing"),
        ("basic_auth_user:\n  a: b\n", "line 1: basic_auth_user .*did you mean basic_auth_users"),
        (TLS + "basic_auth_users:\n", "line 4: basic_auth_users is empty"),
        (USERS + "tls_server_config: {}\n", "tls_server_config is empty"),
        (USERS + USERS, "line 3: basic_auth_users is already set on line 1"),
        (TLS.replace("cert_file: ", "cert_file:\xa0"), "no-break space"),
        (TLS + "---\n" + USERS, "second YAML document"),
        ("basic_auth_users:\n  alice: hunter2\n", "alice must be a bcrypt hash"),
        ("basic_auth_users:\n  alice: 'hunter2\n", "is not YAML"),
        (f"basic_auth_users:\n  alice:{HASH}\n", "must hold 'name: value' lines"),
        (f"basic_auth_users:\n  'a:b': {HASH}\n", "is not a user name"),
        ("tls_server_config:\n  min_version: TLS13\n", "needs cert_file and key_file"),
        ("tls_server_config:\n  cert_file: server.crt\n", "needs both"),
        (TLS.replace("server.key", "client.key"), "does not belong to its certificate"),
        (TLS.replace("server.key", "ca.crt"), "certificate or key"),
        (TLS.replace("server.key", "gone.key"), "line 3: .*gone.key, which cannot be read"),
        (TLS + "  cert: x\n", "both set"),
        (TLS + "  client_ca_file: ca.crt\n", "checks nobody"),
        (TLS + "  client_auth_type: RequireAnyClientCert\n", "would accept any certificate"),
        (TLS + "  client_auth_type: Require\n", "must be one of NoClientCert"),
        (TLS + "  client_allowed_sans: [a]\n", "needs client_auth_type"),
        (MUTUAL + "  client_allowed_sans:\n", "client_allowed_sans is empty"),
        (MUTUAL.replace("ca.crt", "client.key"), "holds no PEM certificate"),
        (TLS + "  min_version: TLS13\n  max_version: TLS12\n", "is above max_version"),
        (TLS + "  cipher_suites: [TLS_RSA_WITH_RC4_128_SHA]\n", "must be one of"),
        (TLS + "  curve_preferences: CurveP256\n", "must be a list"),
        ("http_server_config: {http2: perhaps}", "must be true or false"),
        ("http_server_config: {headers: {Set-Cookie: a}}", "Set-Cookie is not a setting"),
        ('http_server_config: {headers: {X-XSS-Protection: "a\\r\\nb: c"}}', "one line"),
        ("rate_limit: {interval: 5, burst: 1}", "must be a duration"),
        ("rate_limit: {interval: 1s}", "burst must be a whole number"),
        pytest.param("a: " + "[" * 100_000, "nested too deeply", id="deep"),
        pytest.param("#" * 300_000, "larger than 256 KiB", id="large"),
        ("a: &a [x]\nb: [*a, *a]\n", "alias"),
        (b"a: \xe9\n", "not UTF-8"),
    ],
)
def test_a_wrong_web_setting_is_named_in_one_line_without_secrets(file, text, complaint):
    with pytest.raises(UsageError, match=complaint) as refusal:
        load_web_config(file(text))
    assert str(refusal.value).isprintable()
    assert "hunter2" not in str(refusal.value)


def test_a_key_with_a_passphrase_is_refused_instead_of_prompting(file, tmp_path):
    key = serialization.load_pem_private_key((tmp_path / "server.key").read_bytes(), None)
    locked = serialization.BestAvailableEncryption(b"phrase")
    pem = key.private_bytes(serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, locked)
    (tmp_path / "server.key").write_bytes(pem)
    with pytest.raises(UsageError, match="passphrase"):
        load_web_config(file(TLS))


def test_a_pipe_in_place_of_the_file_does_not_block(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(UsageError, match="not a regular file"):
        load_web_config(tmp_path / "pipe")


def test_a_client_password_that_looks_like_a_number_stays_as_typed(file):
    config = load_client_config(file(CLIENT))
    assert base64.b64decode(config.authorization.removeprefix("Basic ")) == b"alice:012345"
    assert config.server_name == "gpuvitals"


def test_a_token_file_loses_its_line_ending(file, tmp_path):
    (tmp_path / "token").write_bytes(b"abc\r\n")
    config = load_client_config(file("authorization: {credentials_file: token}"))
    assert config.authorization == "Bearer abc"


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        ("proxy_url: http://proxy.invalid", "proxy_url is not a setting"),
        ("follow_redirects: true", "never followed"),
        ("basic_auth: {username: a}", "needs password or password_file"),
        ("basic_auth: {username: a, password: b}\nauthorization: {credentials: c}", "keep one"),
        ("tls_config: {cert_file: client.crt}", "needs both"),
        ("tls_config: {server_name: a b}", "must be a host name"),
        ('authorization: {credentials: "a\\nb"}', "one line"),
    ],
)
def test_a_wrong_client_setting_is_named(file, text, complaint):
    with pytest.raises(UsageError, match=complaint):
        load_client_config(file(text))


FRAGMENTS = [*"[]{}:-*&!|>'\"#%?\n\t\0", "~", ": ", "\n  ", '"\\0"', '"\\ud800"', '"\\UFFFFFFFF"']


@pytest.mark.parametrize(
    ("load", "text"),
    [(load_web_config, EVERYTHING), (load_client_config, CLIENT)],
    ids=["web", "client"],
)
@fuzz
@given(data=st.data())
def test_a_damaged_file_is_read_or_refused_in_one_line(file, load, text, data):
    words = text.split(" ")
    edits = st.tuples(st.integers(0, len(words) - 1), st.sampled_from(FRAGMENTS) | st.text())
    for position, fragment in data.draw(st.lists(edits, min_size=1, max_size=3)):
        words[position] = fragment + "\n" * words[position].endswith("\n")
    complaint = ""
    try:
        load(file(" ".join(words)))
    except UsageError as error:
        complaint = str(error)
    assert complaint.isprintable()
