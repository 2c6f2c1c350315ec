"""`--client.config.file`, in the format of a Prometheus HTTP client configuration."""

from __future__ import annotations

import base64
import os
import re
import ssl
from dataclasses import dataclass, field
from pathlib import Path

from gpuvitals.http import tls
from gpuvitals.http.config_file import Setting, fingerprint, read_settings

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
    uses_tls: bool
    server_name: str
    anonymous_context: ssl.SSLContext | None
    identified_context: ssl.SSLContext | None
    files: tuple[Path, ...]
    files_when_read: tuple[object, ...]

    def changed_on_disk(self) -> bool:
        return fingerprint(self.files) != self.files_when_read


def load_client_config(path: str | os.PathLike[str]) -> ClientConfig:
    root = read_settings(path).only(_TOP_LEVEL)
    if root["follow_redirects"].flag():
        raise root["follow_redirects"].error("must be false: redirects are never followed")
    root["enable_http2"].flag()
    section = root["tls_config"].only(_TLS)
    sections = (section, root["basic_auth"], root["authorization"])
    files = (root.file, *(file for part in sections for file in part.referenced_files()))
    files_when_read = fingerprint(files)
    uses_tls = section.value is not None
    anonymous, identified = _contexts(section) if uses_tls else (None, None)
    return ClientConfig(
        authorization=_authorization(root),
        uses_tls=uses_tls,
        server_name=_server_name(section["server_name"]),
        anonymous_context=anonymous,
        identified_context=identified,
        files=files,
        files_when_read=files_when_read,
    )


def _contexts(section: Setting) -> tuple[ssl.SSLContext, ssl.SSLContext]:
    """Returns a context without the client certificate, which is a credential, and one with it."""
    anonymous, identified = _verifying_context(section), _verifying_context(section)
    return anonymous, identified if tls.load_identity(identified, section) else anonymous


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
