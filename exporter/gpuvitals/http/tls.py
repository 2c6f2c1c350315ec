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
    """Trusts the CAs given as `key` or `key_file`. False when neither is set."""
    pem = section.inline_or_file(key)
    if not pem:
        return False
    try:
        # Bundles carry comments with accented names, and cadata takes only ASCII.
        context.load_verify_locations(cadata=pem.encode("ascii", "ignore").decode())
    except (ssl.SSLError, ValueError):
        raise (section[key] or section[f"{key}_file"]).error("holds no PEM certificate") from None
    return True


def load_identity(context: ssl.SSLContext, section: Setting) -> bool:
    """Presents the section's certificate and key. False when neither is set."""
    certificate, key = section.inline_or_file("cert"), section.inline_or_file("key")
    if not certificate and not key:
        return False
    if not certificate or not key:
        raise section.error("needs both cert_file and key_file")

    def refuse_passphrase() -> NoReturn:
        raise section.error("has a key with a passphrase: remove it with `openssl pkey`")

    # The ssl module loads keys only from paths. This one never reaches a disk.
    with open(memfd_create("identity"), "wb") as file:
        file.write(f"{certificate}\n{key}\n".encode("ascii", "ignore"))
        file.flush()
        try:
            context.load_cert_chain(f"/proc/self/fd/{file.fileno()}", password=refuse_passphrase)
        except ssl.SSLError as error:
            raise section.error(_identity_problem(error)) from None
    return True


def _identity_problem(error: ssl.SSLError) -> str:
    if error.reason in ("KEY_VALUES_MISMATCH", "KEY_TYPE_MISMATCH", "NO_CERTIFICATE_ASSIGNED"):
        return "has a key that does not belong to its certificate"
    if error.reason:
        return f"has an unusable certificate or key: {error.reason.lower().replace('_', ' ')}"
    return "has a certificate or key that is not in PEM format"
