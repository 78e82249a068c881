"""`ingest init --host`, `enroll` and `revoke`: who may use the fleet's own broker."""

import re
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from pydantic import SecretStr

from mixres_ingest.fleet.trust import keys as certificates
from mixres_ingest.fleet.trust.keys import Holder, ensure_identity
from mixres_ingest.fleet.trust.mosquitto import INGEST_USER, Enrolment, OwnBroker
from mixres_shared.disk import locked, write_atomically
from mixres_shared.errors import MixresError
from mixres_shared.mqtt import DEFAULT_TLS_PORT, Broker
from mixres_shared.names import check_name
from mixres_shared.security import Bundle
from mixres_shared.wire.signed import FleetIdentity

_AUTHORITY_FILE = "ca-key.pem"
_HOST = re.compile(r"[a-z0-9]([a-z0-9.-]{0,251}[a-z0-9])?|[0-9a-f]*:[0-9a-f:]*:[0-9a-f]*")


def set_up_broker(fleet_folder: Path, host: str, port: int | None) -> OwnBroker:
    """Running it again keeps the authority and every enrolment, and adds the host to the broker's certificate."""
    if not _HOST.fullmatch(host := host.lower()) or host == "0.0.0.0":
        raise MixresError("--host takes the name or address by which devices reach this machine, without a port.")
    if not str(fleet_folder.resolve()).isprintable():
        raise MixresError("Mosquitto's config cannot name this folder. Choose another --fleet.")
    name, folder = ensure_identity(fleet_folder).name, fleet_folder.resolve() / "broker"
    with locked(fleet_folder / "keys.lock"):
        before = OwnBroker.read(fleet_folder)
        if before is None and not (fleet_folder / _AUTHORITY_FILE).exists():
            write_atomically(
                fleet_folder / _AUTHORITY_FILE, certificates.new_authority("mixres fleet").pem, secret=True
            )
        authority = _authority(fleet_folder)
        broker = before or OwnBroker(fleet=name, hosts=[host], port=DEFAULT_TLS_PORT, folder=folder)
        broker.hosts, broker.port = list(dict.fromkeys([host, *broker.hosts])), port or broker.port
        folder.mkdir(exist_ok=True)
        write_atomically(folder / "ca.pem", authority.certificate_pem)
        own = certificates.for_broker(authority, dict.fromkeys([*broker.hosts, "localhost", "127.0.0.1"]))
        write_atomically(folder / "broker.pem", own.pem, secret=True)
        if not (folder / "ingest.pem").exists():
            write_atomically(folder / "ingest.pem", certificates.for_client(authority, INGEST_USER).pem, secret=True)
        broker.write_config()
        _save(broker, authority)
    broker.reload()
    return broker


def enroll(fleet_folder: Path, device: str, out: Path) -> bool:
    """Write the device's bundle. Returns whether the running broker was told."""
    check_name(device)
    with _changing(fleet_folder) as (broker, authority):
        if any(each.device == device and not each.is_revoked for each in broker.enrolments):
            raise MixresError(
                f"'{device}' is enrolled already. To replace its bundle, first run `ingest revoke {device}`."
            )
        user, identity = f"{device[:47]}.{secrets.token_hex(8)}", FleetIdentity.read(fleet_folder)
        assert identity is not None
        holder = certificates.for_client(authority, user)
        bundle = Bundle(
            name=device,
            fleet=identity.name,
            release_key=identity.release_key,
            broker=str(Broker(broker.hosts[0], broker.port, is_tls=True)),
            ca=authority.certificate_pem.decode(),
            certificate=holder.certificate_pem.decode(),
            key=SecretStr(holder.key_pem.decode()),
        )
        if out.exists():
            raise MixresError(f"{out} exists, and is left as it is. Remove it, or name another with --out.")
        write_atomically(out, bundle.encode(), secret=True)
        broker.enrolments.append(Enrolment(device=device, user=user, serial=f"{holder.certificate.serial_number:x}"))
    return broker.reload()


def revoke(fleet_folder: Path, device: str) -> bool:
    """Returns whether the running broker was told. If so, even a connection that is open has lost its rights."""
    with _changing(fleet_folder) as (broker, _):
        if not (own := [each for each in broker.enrolments if each.device == device]):
            raise MixresError(f"'{device}' was never enrolled. `ingest status` lists the devices.")
        for each in own:
            each.is_revoked = True
    return broker.reload()


@contextmanager
def _changing(fleet_folder: Path) -> Iterator[tuple[OwnBroker, Holder]]:
    if OwnBroker.read(fleet_folder) is None:
        raise MixresError(f"{fleet_folder} has no broker of its own. Set one up with `ingest init --host NAME`.")
    with locked(fleet_folder / "keys.lock"):
        broker, authority = OwnBroker.read(fleet_folder), _authority(fleet_folder)
        assert broker is not None
        yield broker, authority
        _save(broker, authority)


def _save(broker: OwnBroker, authority: Holder) -> None:
    serials = [int(each.serial, 16) for each in broker.enrolments if each.is_revoked]
    write_atomically(broker.folder / "revoked.pem", certificates.revocation_list(authority, serials))
    broker.save()


def _authority(fleet_folder: Path) -> Holder:
    try:
        return Holder.from_pem((fleet_folder / _AUTHORITY_FILE).read_bytes())
    except (FileNotFoundError, ValueError):
        raise MixresError(
            f"{fleet_folder / _AUTHORITY_FILE} is missing or damaged. Restore it from a backup."
        ) from None
