"""Applies `--web.config.file`: TLS, client certificates, passwords and a rate limit."""

from __future__ import annotations

import logging
import os
import ssl
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from gpuvitals.http.config_file import fingerprint, read_settings
from gpuvitals.http.server.messages import Request, Response, plain
from gpuvitals.http.server.passwords import PasswordChecker, TooManyChecksError
from gpuvitals.http.server.web_config import WebConfig, canonical_san, parse_web_config
from gpuvitals.util.errors import UsageError

HEALTH_PATHS = ("/health", "/ready")

_CHALLENGE = {"WWW-Authenticate": 'Basic realm="gpuvitals", charset="UTF-8"'}
_RETRY_SOON = {"Retry-After": "1"}
_SAN_KINDS = ("DNS", "email", "IP Address", "URI")

log = logging.getLogger(__name__)


class WebSecurity:
    """Follows the file, and the files that it names, as they change. For one event loop."""

    def __init__(self, path: Path) -> None:
        self._files = [path]
        self._files_when_read: tuple[object, ...] = ()
        self._config = self._read()
        self._passwords = PasswordChecker()
        self._bucket_full_at = 0.0
        self.ssl_context: ssl.SSLContext | None = None
        if self._config.context:
            self.ssl_context = _ForwardingContext.to(self._current_context)

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> WebSecurity:
        """Raises UsageError for anything in the file that is wrong or unknown."""
        return cls(Path(path))

    @property
    def response_headers(self) -> Mapping[str, str]:
        return self._config.headers

    async def refusal(self, request: Request) -> Response | None:
        """The answer to a request that may not pass, or None."""
        if request.path in HEALTH_PATHS and "upgrade" not in request.headers:
            return None
        config = self._current()
        if problem := _certificate_problem(config, request.client_certificate):
            return plain(403, problem)
        if config.users:
            header = request.headers.get("authorization", "")
            try:
                if not await self._passwords.accepts(header, config.users, request.peer):
                    return plain(401, "A user name and password are required.", _CHALLENGE)
            except TooManyChecksError:
                return plain(429, "Too many passwords are waiting to be checked.", _RETRY_SOON)
        # The rate limit comes last, so that refused clients cannot use it up.
        if not self._take_token(config):
            return plain(429, "The rate limit is reached.", _RETRY_SOON)
        return None

    def _take_token(self, config: WebConfig) -> bool:
        if not (limit := config.rate_limit):
            return True
        now = time.monotonic()
        owed = max(0.0, self._bucket_full_at - now)
        if owed > (limit.burst - 1) * limit.interval:
            return False
        self._bucket_full_at = now + owed + limit.interval
        return True

    def _read(self) -> WebConfig:
        # Fingerprints are taken before the reads, so that a write in between is seen next time.
        own = fingerprint(self._files[:1])
        self._files_when_read = own + fingerprint(self._files[1:])
        root = read_settings(self._files[0])
        self._files[1:] = root["tls_server_config"].referenced_files()
        self._files_when_read = own + fingerprint(self._files[1:])
        return parse_web_config(root)

    def _current(self) -> WebConfig:
        if fingerprint(self._files) != self._files_when_read:
            try:
                config = self._read()
                _require_same_protections(self._config, config)
            except UsageError as error:
                log.error("keeping the previous web settings: %s", error)
            else:
                self._config = config
                log.info("reloaded %s", self._files[0])
        return self._config

    def _current_context(self) -> ssl.SSLContext:
        context = self._current().context
        assert context, "a reload cannot switch TLS off"
        return context


class _ForwardingContext(ssl.SSLContext):
    """Gives each new connection the latest context.

    Swapping contexts in an SNI callback would keep the old versions, ciphers and session
    tickets, and so let a client resume with a certificate whose CA has been removed.
    """

    _latest: Callable[[], ssl.SSLContext]

    @classmethod
    def to(cls, latest: Callable[[], ssl.SSLContext]) -> _ForwardingContext:
        context = cls(ssl.PROTOCOL_TLS_SERVER)
        context._latest = latest
        return context

    def wrap_bio(self, *args: Any, **kwargs: Any) -> ssl.SSLObject:
        return self._latest().wrap_bio(*args, **kwargs)


def _certificate_problem(config: WebConfig, certificate: Mapping[str, Any] | None) -> str | None:
    if not config.requires_certificate:
        return None
    if not certificate:
        return "A client certificate is required."
    alternatives = certificate.get("subjectAltName", ())
    names = {canonical_san(name) for kind, name in alternatives if kind in _SAN_KINDS}
    if config.allowed_sans and not names & config.allowed_sans:
        return "The client certificate has none of the allowed names."
    return None


def _require_same_protections(old: WebConfig, new: WebConfig) -> None:
    """Refuses a reload that drops a protection, since a half-written file is valid YAML too."""
    if bool(old.context) != bool(new.context):
        raise UsageError("switching TLS on or off takes a restart")
    for what, before, after in (
        ("passwords", old.users, new.users),
        ("client certificates", old.requires_certificate, new.requires_certificate),
        ("client_allowed_sans", old.allowed_sans, new.allowed_sans),
    ):
        if before and not after:
            raise UsageError(f"switching {what} off takes a restart")
