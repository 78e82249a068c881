"""Checking that a fleet's keys and certificates are there and fit together, for `ingest verify`."""

from collections.abc import Iterator
from pathlib import Path

from cryptography import x509
from cryptography.exceptions import InvalidSignature, UnsupportedAlgorithm

from mixres_ingest.fleet.trust.keys import CertifiedKey, signing_key
from mixres_ingest.fleet.trust.mosquitto import FleetBroker
from mixres_shared.errors import MixresError
from mixres_shared.wire.signed import FleetIdentity

_DAMAGE = (OSError, ValueError, TypeError, InvalidSignature, UnsupportedAlgorithm, x509.InvalidVersion)


def key_problems(folder: Path) -> Iterator[str]:
    """Yield what is wrong with a fleet's keys. One that has only imported recordings has none, and needs none."""
    try:
        if identity := FleetIdentity.read(folder):
            signing_key(folder, identity)
        elif (folder / "release-key.pem").exists() or (folder / "broker").exists():
            yield "fleet.json is missing."
    except (MixresError, OSError, ValueError) as error:
        yield str(error)
    if not ((folder / "broker").exists() or (folder / "ca-key.pem").exists()):
        return
    try:
        if FleetBroker.read(folder) is None:
            yield "broker/broker.json is missing."
    except (MixresError, OSError) as error:
        yield str(error)
    authority = None
    for name in ("ca-key.pem", "broker/broker.pem", "broker/ingest.pem", "broker/ca.pem", "broker/revoked.pem"):
        try:
            content = (folder / name).read_bytes()
            if name.endswith("revoked.pem"):
                x509.load_pem_x509_crl(content)
                continue
            certificate = x509.load_pem_x509_certificate(content)
            if name != "broker/ca.pem" and CertifiedKey.from_pem(content).key.public_key() != certificate.public_key():
                raise ValueError("the key is not the certificate's")
            if issuer := certificate if name == "ca-key.pem" else authority:
                certificate.verify_directly_issued_by(issuer)
                authority = issuer
        except _DAMAGE:
            yield f"{name} is missing or damaged."
    yield from (
        f"broker/{name} is missing." for name in ("acl", "mosquitto.conf") if not (folder / "broker" / name).exists()
    )
