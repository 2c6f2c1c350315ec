"""Applies `--web.config.file`: TLS, client certificates, passwords and a rate limit."""

from __future__ import annotations

import logging
import os
import ssl
import time
from collections.abc import Callable, Mapping
from typing import Any

from gpuvitals.http.config_file import read_settings
from gpuvitals.http.server.messages import Request, Response, plain
from gpuvitals.http.server.passwords import PasswordChecker, TooManyChecksError
from gpuvitals.http.server.web_config import WebConfig, canonical_san, parse_web_config
from gpuvitals.util.errors import UsageError
from gpuvitals.util.files import FileWatch

HEALTH_PATHS = ("/health", "/ready")

_CHALLENGE = {"WWW-Authenticate": 'Basic realm="gpuvitals", charset="UTF-8"'}
_RETRY_SOON = {"Retry-After": "1"}
_SAN_KINDS = ("DNS", "email", "IP Address", "URI")

log = logging.getLogger(__name__)


class WebSecurity:
    """Follows the file, and the files that it names, as they change. For one event loop."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        """Raises UsageError for anything in the file that is wrong or unknown."""
        self._watch = FileWatch(path)
        self._config = parse_web_config(read_settings(path, self._watch))
        self._passwords = PasswordChecker()
        self._bucket_full_at = 0.0
        self.ssl_context = self._config.context and _ForwardingContext.to(self._current_context)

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

    def _current(self) -> WebConfig:
        if self._watch.changed():
            try:
                config = parse_web_config(read_settings(self._watch.path, self._watch))
                _require_same_protections(self._config, config)
            except UsageError as error:
                log.error("keeping the previous web settings: %s", error)
            else:
                self._config = config
                log.info("reloaded %s", self._watch.path)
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
