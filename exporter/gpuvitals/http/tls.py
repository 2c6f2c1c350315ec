"""The TLS settings that the server's and the client's files have in common."""

from __future__ import annotations

import ssl
from typing import NoReturn

from gpuvitals.http.config_file import Setting
from gpuvitals.util.syscalls import memfd_create

# The format knows two older versions. They are never spoken: TLS 1.2 is the floor.
_VERSIONS = {
    "TLS10": ssl.TLSVersion.TLSv1,
    "TLS11": ssl.TLSVersion.TLSv1_1,
    "TLS12": ssl.TLSVersion.TLSv1_2,
    "TLS13": ssl.TLSVersion.TLSv1_3,
}


def limit_versions(context: ssl.SSLContext, section: Setting) -> None:
    lowest = _VERSIONS[section["min_version"].choice(_VERSIONS, "TLS12")]
    highest = _VERSIONS[section["max_version"].choice(("TLS12", "TLS13"), "TLS13")]
    if lowest > highest:
        raise section["min_version"].error("is above max_version")
    context.minimum_version = max(lowest, ssl.TLSVersion.TLSv1_2)
    context.maximum_version = highest


def load_authorities(context: ssl.SSLContext, section: Setting, key: str) -> bool:
    """Trusts the CAs given as `key` or `key_file`. Returns False if neither is set."""
    if not (setting := section[key] or section[f"{key}_file"]):
        return False
    try:
        context.load_verify_locations(cadata=_pem(section, key))
    except (ssl.SSLError, ValueError):
        raise setting.error("holds no PEM certificate") from None
    return True


def load_identity(context: ssl.SSLContext, section: Setting) -> bool:
    """Presents the section's certificate and key. Returns False if neither is set."""
    if not any(section[name] for name in ("cert", "cert_file", "key", "key_file")):
        return False
    certificate, key = _pem(section, "cert"), _pem(section, "key")
    if not certificate or not key:
        raise section.error("needs both cert_file and key_file")

    def refuse_passphrase() -> NoReturn:
        raise section.error("has a key with a passphrase: remove it with `openssl pkey`")

    # The ssl module loads keys only from paths. This one never reaches a disk.
    with open(memfd_create("identity"), "wb") as file:
        file.write(f"{certificate}\n{key}\n".encode())
        file.flush()
        try:
            context.load_cert_chain(f"/proc/self/fd/{file.fileno()}", password=refuse_passphrase)
        except ssl.SSLError as error:
            raise section.error(_identity_problem(error)) from None
    return True


def _pem(section: Setting, key: str) -> str:
    """The ssl module takes only ASCII, but bundles hold accented comments and byte-order marks."""
    return section.inline_or_file(key).encode("ascii", "ignore").decode()


def _identity_problem(error: ssl.SSLError) -> str:
    if error.reason in ("KEY_VALUES_MISMATCH", "KEY_TYPE_MISMATCH", "NO_CERTIFICATE_ASSIGNED"):
        return "has a key that does not belong to its certificate"
    if error.reason:
        return f"has an unusable certificate or key: {error.reason.lower().replace('_', ' ')}"
    return "has a certificate or key that is not in PEM format"
