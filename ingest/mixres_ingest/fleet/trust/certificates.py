"""The fleet's certificate authority."""

import ipaddress
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from typing import Self

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

# A Pi has no clock until it finds the network, and nobody renews certificates in the field. Revoking is what ends one.
_VALID_FROM = datetime(1970, 1, 1, tzinfo=UTC)
_VALID_UNTIL = datetime(9999, 12, 31, 23, 59, 59, tzinfo=UTC)
_USES = (
    *("digital_signature", "content_commitment", "key_encipherment", "data_encipherment", "key_agreement"),
    *("key_cert_sign", "crl_sign", "encipher_only", "decipher_only"),
)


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
