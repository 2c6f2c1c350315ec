"""`--web.config.file`, in the format of the Prometheus exporter-toolkit."""

from __future__ import annotations

import contextlib
import ipaddress
import logging
import re
import ssl
from collections.abc import Mapping
from dataclasses import dataclass, field

from gpuvitals.http import tls
from gpuvitals.http.config_file import Setting
from gpuvitals.util.durations import GO, parse_duration

_log = logging.getLogger(__name__)

_TOP_LEVEL = ("tls_server_config", "http_server_config", "basic_auth_users", "rate_limit")
_TLS = (
    *("cert", "cert_file", "key", "key_file", "min_version", "max_version"),
    *("client_auth_type", "client_ca", "client_ca_file", "client_allowed_sans"),
    *("cipher_suites", "prefer_server_cipher_suites", "curve_preferences"),
)
_REQUIRED = "RequireAndVerifyClientCert"
_CLIENT_AUTH = ("NoClientCert", "VerifyClientCertIfGiven", _REQUIRED)
_UNVERIFIED_CLIENT_AUTH = ("RequestClientCert", "RequireAnyClientCert", "RequireClientCert")
_CURVES = {
    "CurveP256": "prime256v1",
    "CurveP384": "secp384r1",
    "CurveP521": "secp521r1",
    "X25519": "X25519",
}
_TLS13_CIPHERS = (
    "TLS_AES_128_GCM_SHA256",
    "TLS_AES_256_GCM_SHA384",
    "TLS_CHACHA20_POLY1305_SHA256",
)
# Go's names, which the format uses, and OpenSSL's.
_TLS12_CIPHERS = {
    f"TLS_ECDHE_{signature}_WITH_{go_name}": f"ECDHE-{signature}-{openssl_name}"
    for signature in ("ECDSA", "RSA")
    for go_name, openssl_name in (
        ("AES_128_GCM_SHA256", "AES128-GCM-SHA256"),
        ("AES_256_GCM_SHA384", "AES256-GCM-SHA384"),
        ("CHACHA20_POLY1305_SHA256", "CHACHA20-POLY1305"),
        ("AES_128_CBC_SHA", "AES128-SHA"),
        ("AES_256_CBC_SHA", "AES256-SHA"),
    )
}
_HEADERS: dict[str, tuple[str, ...]] = {
    "Content-Security-Policy": (),
    "Strict-Transport-Security": (),
    "X-Content-Type-Options": ("nosniff",),
    "X-Frame-Options": ("deny", "sameorigin"),
    "X-XSS-Protection": (),
}
_BCRYPT_HASH = re.compile(
    r"\$2[aby]\$(0[4-9]|[12][0-9]|3[01])\$[./A-Za-z0-9]{21}[.Oeu][./A-Za-z0-9]{31}"
)


@dataclass(frozen=True)
class RateLimit:
    interval: float
    burst: int


@dataclass(frozen=True)
class WebConfig:
    context: ssl.SSLContext | None
    requires_certificate: bool
    allowed_sans: frozenset[str]
    users: Mapping[str, bytes] = field(repr=False)
    headers: Mapping[str, str]
    rate_limit: RateLimit | None


def parse_web_config(root: Setting) -> WebConfig:
    if not any(root.only(_TOP_LEVEL).entries().values()):
        raise root.error("sets nothing. To serve without TLS or passwords, leave the flag out")
    # A heading with nothing under it is most often a template that failed to fill in.
    for name in ("tls_server_config", "basic_auth_users"):
        if name in root.entries() and not root[name]:
            raise root[name].error("is empty: fill it in or remove it")
    section = root["tls_server_config"].only(_TLS)
    client_auth = _client_auth(section)
    http = root["http_server_config"].only(("http2", "headers"))
    http["http2"].flag()
    return WebConfig(
        context=_context(section, client_auth) if section else None,
        requires_certificate=client_auth == _REQUIRED,
        allowed_sans=_allowed_sans(section, client_auth),
        users=_users(root["basic_auth_users"]),
        headers=_headers(http["headers"]),
        rate_limit=_rate_limit(root["rate_limit"].only(("interval", "burst"))),
    )


def canonical_san(name: str) -> str:
    """One spelling for an IP address, of which IPv6 has many."""
    try:
        return str(ipaddress.ip_address(name.strip()))
    except ValueError:
        return name


def _client_auth(section: Setting) -> str:
    setting = section["client_auth_type"]
    if setting.text() in _UNVERIFIED_CLIENT_AUTH:
        raise setting.error(f"{setting.text()} would accept any certificate: use {_REQUIRED}")
    return setting.choice(_CLIENT_AUTH, "NoClientCert")


def _context(section: Setting, client_auth: str) -> ssl.SSLContext:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.options |= ssl.OP_NO_RENEGOTIATION
    context.set_alpn_protocols(["http/1.1"])
    if not tls.load_identity(context, section):
        raise section.error("needs cert_file and key_file")
    tls.limit_versions(context, section)
    _limit_ciphers(context, section)
    _limit_curves(context, section["curve_preferences"])
    has_authorities = tls.load_authorities(context, section, "client_ca")
    if has_authorities and client_auth == "NoClientCert":
        raise section.error(f"has a client CA but checks nobody: set client_auth_type: {_REQUIRED}")
    if client_auth != "NoClientCert":
        if not has_authorities:
            context.load_default_certs(ssl.Purpose.CLIENT_AUTH)  # As the exporter-toolkit does.
            if not section["client_allowed_sans"]:
                _log.warning(
                    "with no client_ca_file and no client_allowed_sans, a certificate from any CA "
                    "that this system trusts is accepted"
                )
        # A wrong certificate fails the handshake. A missing one is refused per request, since
        # the kubelet's health checks have none to show.
        context.verify_mode = ssl.CERT_OPTIONAL
    return context


def _limit_ciphers(context: ssl.SSLContext, section: Setting) -> None:
    if not section["prefer_server_cipher_suites"].flag(default=True):
        context.options &= ~ssl.OP_CIPHER_SERVER_PREFERENCE
    known = (*_TLS12_CIPHERS, *_TLS13_CIPHERS)
    names = [item.choice(known) for item in section["cipher_suites"].items()]
    # As in Go, the list has no say over TLS 1.3.
    if older := [_TLS12_CIPHERS[name] for name in names if name in _TLS12_CIPHERS]:
        try:
            context.set_ciphers(":".join(older))
        except ssl.SSLError:
            raise section["cipher_suites"].error("has none that this OpenSSL offers") from None
    elif names:
        if context.maximum_version < ssl.TLSVersion.TLSv1_3:
            raise section["cipher_suites"].error("has none for TLS 1.2, which is max_version")
        context.minimum_version = ssl.TLSVersion.TLSv1_3


def _limit_curves(context: ssl.SSLContext, setting: Setting) -> None:
    """The ssl module takes one curve, so it gets the first of the list that it knows."""
    curves = [_CURVES[item.choice(_CURVES)] for item in setting.items()]
    for curve in curves:
        with contextlib.suppress(ssl.SSLError, ValueError):
            context.set_ecdh_curve(curve)
            return
    if curves:
        raise setting.error("has no curve that this Python can select: add CurveP256")


def _allowed_sans(section: Setting, client_auth: str) -> frozenset[str]:
    if "client_allowed_sans" not in section.entries():
        return frozenset()
    setting = section["client_allowed_sans"]
    if not setting.items() or not all(setting.items()):
        raise setting.error("is empty or has an empty name: fill it in or remove it")
    if client_auth != _REQUIRED:
        raise setting.error(f"needs client_auth_type: {_REQUIRED}")
    return frozenset(canonical_san(item.text()) for item in setting.items())


def _users(section: Setting) -> dict[str, bytes]:
    for name, entry in section.entries().items():
        if not name or ":" in name or not name.isprintable():
            raise entry.error("is not a user name: it is empty or has a colon or control code")
        if not _BCRYPT_HASH.fullmatch(entry.text().strip()):
            raise entry.error("must be a bcrypt hash, such as `htpasswd -nBC 10 ''` prints")
    return {name: entry.text().strip().encode() for name, entry in section.entries().items()}


def _headers(section: Setting) -> dict[str, str]:
    for name, entry in section.only(_HEADERS).entries().items():
        if _HEADERS[name]:
            entry.choice(_HEADERS[name])
        elif not re.fullmatch(r"[ -~]+", entry.text().strip()):
            raise entry.error("must be one line of ASCII text")
    return {name: entry.text().strip() for name, entry in section.entries().items()}


def _rate_limit(section: Setting) -> RateLimit | None:
    if not section:
        return None
    try:
        seconds = parse_duration(section["interval"].text(), GO)
    except ValueError:
        raise section["interval"].error("must be a duration such as 100ms or 1s") from None
    burst = section["burst"].text()
    if not seconds:
        return None
    if not re.fullmatch(r"[1-9][0-9]{0,8}", burst):
        raise section["burst"].error("must be a whole number of at least 1")
    return RateLimit(seconds, int(burst))
