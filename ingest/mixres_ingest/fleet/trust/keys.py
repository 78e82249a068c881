"""The fleet's keys: the release key that signs documents, and the certificate authority that vouches for clients."""

import base64
import ipaddress
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Self

from cryptography import x509
from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

from mixres_shared.disk import locked, write_atomically
from mixres_shared.errors import MixresError
from mixres_shared.names import check_name
from mixres_shared.wire.signed import DEFAULT_FLEET_NAME, FleetIdentity

_KEY_FILE = "release-key.pem"
# A Pi has no clock until it finds the network, and nobody renews certificates in the field. Revoking is what ends one.
_VALID_FROM = datetime(1970, 1, 1, tzinfo=UTC)
_VALID_UNTIL = datetime(9999, 12, 31, 23, 59, 59, tzinfo=UTC)
_USES = (
    *("digital_signature", "content_commitment", "key_encipherment", "data_encipherment", "key_agreement"),
    *("key_cert_sign", "crl_sign", "encipher_only", "decipher_only"),
)


def ensure_identity(folder: Path, name: str | None = None) -> FleetIdentity:
    """The fleet's name and public key. Makes them if the folder has none, and never replaces them."""
    check_name(name or DEFAULT_FLEET_NAME)
    with locked(folder / "keys.lock"):
        identity = FleetIdentity.read(folder)
        if identity is None:
            if not (folder / _KEY_FILE).exists():
                pem = Ed25519PrivateKey.generate().private_bytes(
                    serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
                )
                write_atomically(folder / _KEY_FILE, pem, secret=True)
            identity = FleetIdentity(name=name or DEFAULT_FLEET_NAME, release_key=_public_text(_read_key(folder)))
            write_atomically(folder / "fleet.json", f"{identity.model_dump_json(indent=2)}\n".encode())
    if name not in (None, identity.name):
        raise MixresError(f"{folder} holds the fleet '{identity.name}' already. Use another --fleet folder.")
    return identity


def signing_key(folder: Path, identity: FleetIdentity) -> Ed25519PrivateKey:
    key = _read_key(folder)
    if _public_text(key) != identity.release_key:
        raise MixresError(f"{folder / _KEY_FILE} is not the key that devices trust. Restore it from a backup.")
    return key


def _read_key(folder: Path) -> Ed25519PrivateKey:
    try:
        key = serialization.load_pem_private_key((folder / _KEY_FILE).read_bytes(), None)
    except (FileNotFoundError, ValueError, TypeError, UnsupportedAlgorithm):
        key = None
    if not isinstance(key, Ed25519PrivateKey):
        raise MixresError(f"{folder / _KEY_FILE} is missing or damaged. Restore it from a backup.")
    return key


def _public_text(key: Ed25519PrivateKey) -> str:
    return base64.b64encode(key.public_key().public_bytes_raw()).decode()


@dataclass(frozen=True)
class Holder:
    """A certificate with its key."""

    certificate: x509.Certificate
    key: ec.EllipticCurvePrivateKey

    @classmethod
    def from_pem(cls, pem: bytes) -> Self:
        """Raises ValueError."""
        key = serialization.load_pem_private_key(pem, None)
        if not isinstance(key, ec.EllipticCurvePrivateKey):
            raise ValueError("it is another kind of key")
        return cls(x509.load_pem_x509_certificate(pem), key)

    @property
    def certificate_pem(self) -> bytes:
        return self.certificate.public_bytes(serialization.Encoding.PEM)

    @property
    def key_pem(self) -> bytes:
        form = serialization.PrivateFormat.PKCS8
        return self.key.private_bytes(serialization.Encoding.PEM, form, serialization.NoEncryption())

    @property
    def pem(self) -> bytes:
        return self.certificate_pem + self.key_pem


def new_authority(name: str) -> Holder:
    return _issue(None, name, {"key_cert_sign", "crl_sign"}, [])


def for_client(authority: Holder, user: str) -> Holder:
    """It cannot pass for the broker."""
    return _issue(authority, user, {"digital_signature"}, [x509.ExtendedKeyUsage([ExtendedKeyUsageOID.CLIENT_AUTH])])


def for_broker(authority: Holder, hosts: Iterable[str]) -> Holder:
    def named(host: str) -> x509.GeneralName:
        try:
            return x509.IPAddress(ipaddress.ip_address(host))
        except ValueError:
            return x509.DNSName(host)

    extensions = [
        x509.ExtendedKeyUsage([ExtendedKeyUsageOID.SERVER_AUTH]),
        x509.SubjectAlternativeName(map(named, hosts)),
    ]
    return _issue(authority, "mixres broker", {"digital_signature"}, extensions)


def revocation_list(authority: Holder, serials: Iterable[int]) -> bytes:
    # Of the lists that it has loaded, OpenSSL goes by the latest, to the second. So each dates from its length.
    revoked = [x509.RevokedCertificateBuilder(serial, _VALID_FROM).build() for serial in serials]
    issued = _VALID_FROM + timedelta(seconds=len(revoked))
    builder = x509.CertificateRevocationListBuilder(authority.certificate.subject, issued, _VALID_UNTIL, [], revoked)
    return builder.sign(authority.key, hashes.SHA256()).public_bytes(serialization.Encoding.PEM)


def _issue(authority: Holder | None, name: str, uses: set[str], extensions: Sequence[x509.ExtensionType]) -> Holder:
    key = ec.generate_private_key(ec.SECP256R1())
    subject = x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, name)])
    issuer, signer = (authority.certificate.subject, authority.key) if authority else (subject, key)
    builder = (
        x509.CertificateBuilder(
            issuer, subject, key.public_key(), x509.random_serial_number(), _VALID_FROM, _VALID_UNTIL
        )
        .add_extension(x509.BasicConstraints(authority is None, None if authority else 0), critical=True)
        .add_extension(x509.KeyUsage(**{use: use in uses for use in _USES}), critical=True)
        .add_extension(x509.SubjectKeyIdentifier.from_public_key(key.public_key()), critical=False)
        .add_extension(x509.AuthorityKeyIdentifier.from_issuer_public_key(signer.public_key()), critical=False)
    )
    for extension in extensions:
        builder = builder.add_extension(extension, critical=False)
    return Holder(builder.sign(signer, hashes.SHA256()), key)
