"""Setting up the fleet's own broker, and enrolling and revoking the devices that may use it."""

import re
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from pydantic import SecretStr

from mixres_ingest.fleet.trust import keys
from mixres_ingest.fleet.trust.mosquitto import INGEST_USER, Enrolment, FleetBroker
from mixres_shared.disk import locked, write_atomically
from mixres_shared.errors import MixresError
from mixres_shared.mqtt import DEFAULT_TLS_PORT, Broker
from mixres_shared.names import check_name
from mixres_shared.security import Bundle
from mixres_shared.wire.signed import FleetIdentity

_AUTHORITY_FILE = "ca-key.pem"
_HOST = re.compile(r"[a-z0-9]([a-z0-9.-]{0,251}[a-z0-9])?|[0-9a-f]*:[0-9a-f:]*:[0-9a-f]*")


def set_up_broker(fleet_folder: Path, host: str, port: int | None) -> FleetBroker:
    """Write the certificates and the config of a Mosquitto that devices reach at `host`, and return its settings.

    Running it again keeps the authority and every enrolment, and adds the host to the broker's certificate.
    """
    if not _HOST.fullmatch(host := host.lower()) or host == "0.0.0.0":
        raise MixresError("--host takes the name or address by which devices reach this machine, without a port.")
    if not str(fleet_folder.resolve()).isprintable():
        raise MixresError("Mosquitto's config cannot name this folder. Choose another --fleet.")
    name, folder = keys.ensure_identity(fleet_folder).name, fleet_folder.resolve() / "broker"
    with locked(fleet_folder / "keys.lock"):
        before = FleetBroker.read(fleet_folder)
        if before is None and not (path := fleet_folder / _AUTHORITY_FILE).exists():
            write_atomically(path, keys.new_authority("mixres fleet").pem, secret=True)
        authority = _read_authority(fleet_folder)
        broker = before or FleetBroker(fleet=name, hosts=[host], port=DEFAULT_TLS_PORT, folder=folder)
        broker.hosts, broker.port = list(dict.fromkeys([host, *broker.hosts])), port or broker.port
        folder.mkdir(exist_ok=True)
        write_atomically(folder / "ca.pem", authority.certificate_pem)
        own = keys.for_broker(authority, dict.fromkeys([*broker.hosts, "localhost", "127.0.0.1"]))
        write_atomically(folder / "broker.pem", own.pem, secret=True)
        if not (folder / "ingest.pem").exists():
            write_atomically(folder / "ingest.pem", keys.for_client(authority, INGEST_USER).pem, secret=True)
        broker.write_config()
        _save(broker, authority)
    broker.reload()
    return broker


def enroll(fleet_folder: Path, device: str, out: Path) -> bool:
    """Issue a device's certificate, and write its bundle to `out`. Return whether a running broker was reloaded."""
    check_name(device)
    with _edit_broker(fleet_folder) as (broker, authority):
        if any(each.device == device and not each.is_revoked for each in broker.enrolments):
            raise MixresError(
                f"'{device}' is enrolled already. To replace its bundle, first run `ingest revoke {device}`."
            )
        user, identity = f"{device[:47]}.{secrets.token_hex(8)}", FleetIdentity.read(fleet_folder)
        assert identity is not None
        client = keys.for_client(authority, user)
        bundle = Bundle(
            name=device,
            fleet=identity.name,
            release_key=identity.release_key,
            broker=str(Broker(broker.hosts[0], broker.port, is_tls=True)),
            ca=authority.certificate_pem.decode(),
            certificate=client.certificate_pem.decode(),
            key=SecretStr(client.key_pem.decode()),
        )
        if out.exists():
            raise MixresError(f"{out} exists, and is left as it is. Remove it, or name another with --out.")
        write_atomically(out, bundle.encode(), secret=True)
        broker.enrolments.append(Enrolment(device=device, user=user, serial=f"{client.certificate.serial_number:x}"))
    return broker.reload()


def revoke(fleet_folder: Path, device: str) -> bool:
    """Revoke a device's certificates, and return whether a running broker was reloaded.

    If it was, even a connection that is already open has lost its rights.
    """
    with _edit_broker(fleet_folder) as (broker, _):
        if not (own := [each for each in broker.enrolments if each.device == device]):
            raise MixresError(f"'{device}' was never enrolled. `ingest status` lists the devices.")
        for each in own:
            each.is_revoked = True
    return broker.reload()


def read_enrolments(fleet_folder: Path) -> dict[str, bool]:
    """Return each device that was ever enrolled, with True if it still is and False if it has been revoked."""
    broker = FleetBroker.read(fleet_folder)
    return {each.device: not each.is_revoked for each in broker.enrolments} if broker else {}


@contextmanager
def _edit_broker(fleet_folder: Path) -> Iterator[tuple[FleetBroker, keys.CertifiedKey]]:
    """Give the broker's settings and the certificate authority under the keys' lock, and save the settings after."""
    if FleetBroker.read(fleet_folder) is None:
        raise MixresError(f"{fleet_folder} has no broker of its own. Set one up with `ingest init --host NAME`.")
    with locked(fleet_folder / "keys.lock"):
        broker, authority = FleetBroker.read(fleet_folder), _read_authority(fleet_folder)
        assert broker is not None
        yield broker, authority
        _save(broker, authority)


def _save(broker: FleetBroker, authority: keys.CertifiedKey) -> None:
    """Write the list of revoked certificates, and then the broker's ACL and settings."""
    serials = [int(each.serial, 16) for each in broker.enrolments if each.is_revoked]
    write_atomically(broker.folder / "revoked.pem", keys.revocation_list(authority, serials))
    broker.save()


def _read_authority(fleet_folder: Path) -> keys.CertifiedKey:
    path = fleet_folder / _AUTHORITY_FILE
    try:
        return keys.CertifiedKey.from_pem(path.read_bytes())
    except (FileNotFoundError, ValueError):
        raise MixresError(f"{path} is missing or damaged. Restore it from a backup.") from None
