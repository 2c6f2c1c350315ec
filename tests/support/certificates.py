"""A throwaway certificate authority, and the settings files that use it."""

import datetime
import ipaddress
import ssl
from pathlib import Path
from typing import NamedTuple

import bcrypt
import yaml
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec


class Identity(NamedTuple):
    cert_file: str
    key_file: str


def password_hash(password):
    """The salt is fixed, since hashes appear in the names of tests, which workers must agree on."""
    return bcrypt.hashpw(password.encode(), b"$2b$04$etR6wdUdbgQWiAzgdq.rNu").decode()


def write_yaml(path, settings):
    """Replaces the file in one step, as a kubelet does."""
    draft = Path(f"{path}.draft")
    draft.write_text(yaml.safe_dump(settings))
    return draft.replace(path)


def _alternative_name(name):
    try:
        return x509.IPAddress(ipaddress.ip_address(name))
    except ValueError:
        return x509.UniformResourceIdentifier(name) if "://" in name else x509.DNSName(name)


class Authority:
    def __init__(self, folder, name="ca"):
        self._folder, self._name = Path(folder), name
        self._key = ec.generate_private_key(ec.SECP256R1())
        usage = x509.KeyUsage(True, False, False, False, False, True, True, False, False)
        self.ca_file = self._sign(name, self._key, [x509.BasicConstraints(True, None), usage])

    def issue(self, name, *alternative_names):
        """Writes NAME.crt and NAME.key, good for a server or a client."""
        key = ec.generate_private_key(ec.SECP256R1())
        names = x509.SubjectAlternativeName(map(_alternative_name, alternative_names or [name]))
        key_file = self._folder / f"{name}.key"
        key_file.write_bytes(
            key.private_bytes(
                serialization.Encoding.PEM,
                serialization.PrivateFormat.PKCS8,
                serialization.NoEncryption(),
            )
        )
        return Identity(self._sign(name, key, [names]), str(key_file))

    def client_context(self, identity=None):
        context = ssl.create_default_context(cafile=self.ca_file)
        if identity:
            context.load_cert_chain(*identity)
        return context

    def _sign(self, name, key, extensions):
        now, day = datetime.datetime.now(datetime.timezone.utc), datetime.timedelta(days=1)
        builder = x509.CertificateBuilder(
            issuer_name=x509.Name.from_rfc4514_string(f"CN={self._name}"),
            subject_name=x509.Name.from_rfc4514_string(f"CN={name}"),
            public_key=key.public_key(),
            serial_number=x509.random_serial_number(),
            not_valid_before=now - day,
            not_valid_after=now + day,
        )
        for extension in (
            *extensions,
            x509.SubjectKeyIdentifier.from_public_key(key.public_key()),
            x509.AuthorityKeyIdentifier.from_issuer_public_key(self._key.public_key()),
        ):
            builder = builder.add_extension(extension, isinstance(extension, x509.BasicConstraints))
        path = self._folder / f"{name}.crt"
        certificate = builder.sign(self._key, hashes.SHA256())
        path.write_bytes(certificate.public_bytes(serialization.Encoding.PEM))
        return str(path)
