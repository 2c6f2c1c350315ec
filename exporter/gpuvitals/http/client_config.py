"""`--client.config.file`, in the format of a Prometheus HTTP client configuration."""

from __future__ import annotations

import base64
import os
import re
import ssl
from dataclasses import dataclass, field

from gpuvitals.http import tls
from gpuvitals.http.config_file import Setting, read_settings
from gpuvitals.util.files import FileWatch

_TOP_LEVEL = ("basic_auth", "authorization", "tls_config", "follow_redirects", "enable_http2")
_BASIC_AUTH = ("username", "username_file", "password", "password_file")
_AUTHORIZATION = ("type", "credentials", "credentials_file")
_TLS = (
    *("ca", "ca_file", "cert", "cert_file", "key", "key_file"),
    *("server_name", "insecure_skip_verify", "min_version", "max_version"),
)


@dataclass(frozen=True)
class ClientConfig:
    authorization: str = field(repr=False)
    server_name: str
    contexts: dict[bool, ssl.SSLContext]  # The key tells whether it may show the certificate.


def load_client_config(
    path: str | os.PathLike[str], watch: FileWatch | None = None
) -> ClientConfig:
    root = read_settings(path, watch).only(_TOP_LEVEL)
    if root["follow_redirects"].flag():
        raise root["follow_redirects"].error("must be false: redirects are never followed")
    root["enable_http2"].flag()
    section = root["tls_config"].only(_TLS)
    contexts = {}
    if section.value is not None:
        contexts = {trusted: _verifying_context(section) for trusted in (False, True)}
        tls.load_identity(contexts[True], section)  # It is a credential like any other.
    return ClientConfig(_authorization(root), _server_name(section["server_name"]), contexts)


def _verifying_context(section: Setting) -> ssl.SSLContext:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    tls.limit_versions(context, section)
    has_authorities = tls.load_authorities(context, section, "ca")
    if section["insecure_skip_verify"].flag():
        context.check_hostname = False
        context.verify_mode = ssl.CERT_NONE
    elif not has_authorities:
        context.load_default_certs()
    return context


def _server_name(setting: Setting) -> str:
    if setting and not re.fullmatch(r"[\w:-]{1,63}(\.[\w-]{1,63})*", setting.text(), re.ASCII):
        raise setting.error("must be a host name")
    return setting.text()


def _authorization(root: Setting) -> str:
    basic, token = root["basic_auth"].only(_BASIC_AUTH), root["authorization"].only(_AUTHORIZATION)
    if basic and token:
        raise token.error("and basic_auth are both set: keep one")
    if basic:
        username, password = _secret(basic, "username"), _secret(basic, "password")
        if ":" in username:
            raise basic.error("has a colon in its username")
        pair = f"{username}:{password}".encode(errors="replace")
        return f"Basic {base64.b64encode(pair).decode()}"
    if token:
        header = f"{token['type'].text() or 'Bearer'} {_secret(token, 'credentials')}"
        if not re.fullmatch(r"[!-~]+( [!-~]+)+", header):
            raise token.error("must be one line of ASCII text")
        return header
    return ""


def _secret(section: Setting, key: str) -> str:
    text = section.inline_or_file(key)
    if not text:
        raise section.error(f"needs {key} or {key}_file")
    return text.strip() if section[f"{key}_file"] else text
