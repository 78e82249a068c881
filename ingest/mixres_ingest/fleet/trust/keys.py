"""The fleet's release key."""

import base64
from pathlib import Path

from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from mixres_shared.disk import locked, write_atomically
from mixres_shared.errors import MixresError
from mixres_shared.names import check_name
from mixres_shared.wire.signed import DEFAULT_FLEET_NAME, FleetIdentity

_KEY_FILE = "release-key.pem"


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
