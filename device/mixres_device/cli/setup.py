"""`device init`: a commented config, its credentials, and a systemd unit that runs it."""

import getpass
import json
import re
import secrets
import socket
import sys
from importlib import resources
from pathlib import Path
from string import Template

from mixres_device.config import load_config
from mixres_shared.disk import write_atomically
from mixres_shared.errors import MixresError
from mixres_shared.mqtt import Broker
from mixres_shared.names import check_name, name_from
from mixres_shared.security import Bundle, is_loopback
from mixres_shared.wire.signed import DEFAULT_FLEET_NAME, FleetIdentity

UNIT_FILE = "mixres-device.service"
_CREDENTIAL_FILES = {"ca": "ca.pem", "certificate": "device.pem"}


def default_name(broker: str) -> str:
    """Name a device after its machine, with a random ending if the broker is on another.

    Boards often keep the host name that they came with, and two devices of one name would be stored as one subject.
    """
    host = name_from(socket.gethostname().partition(".")[0])
    return host if is_loopback(Broker.parse(broker).host) else f"{host[:57]}-{secrets.token_hex(3)}"


def write_config(
    path: Path,
    *,
    name: str,
    broker: str,
    source: str,
    private: bool,
    fleet: FleetIdentity | None,
    has_bundle: bool = False,
    trusted_network: bool = False,
) -> None:
    sources = dict(re.findall(r"^\[(\w+)\]\n(.*?)\n*(?=^\[|\Z)", _template("sources.toml"), re.MULTILINE | re.DOTALL))
    if source not in sources:
        raise MixresError(f"There is no source {source!r}. Choose from: {', '.join(sources)}.")
    if path.exists():
        raise MixresError(f"{path} exists, and is left as it is. Edit it, or name another with --config.")
    Broker.parse(broker).check_transport(trusted_network=trusted_network)
    stream = "audio" if source in ("microphone", "pcm") else "sensor"
    if has_bundle and source == "synthetic":  # its labelled windows must not join those of the fleet's real sensors
        stream = "synthetic"
    text = Template(_template("device.toml")).substitute(
        name=json.dumps(check_name(name)),
        broker=json.dumps(str(Broker.parse(broker))),
        trusted_network=json.dumps(trusted_network),
        fleet=f'fleet = "{fleet.name}"' if fleet else f'# fleet = "{DEFAULT_FLEET_NAME}"',
        release_key=f'release_key = "{fleet.release_key}"' if fleet else '# release_key = "..."',
        credentials="\n".join(
            f'{"" if has_bundle else "# "}{key} = "{file}"' for key, file in _CREDENTIAL_FILES.items()
        ),
        private=json.dumps(private),
        stream=stream,
        source=sources[source],
    )
    path.parent.mkdir(parents=True, exist_ok=True)
    if source == "folder":
        (path.parent / "inbox").mkdir(exist_ok=True)
    write_atomically(path, text.encode())


def take_bundle(bundle: Bundle, path: Path, *, source: str, private: bool) -> bool:
    """Write a config and its credentials. If the device has a config, renew only those, and return False."""
    if is_new := not path.exists():
        fleet = FleetIdentity(name=bundle.fleet, release_key=bundle.release_key)
        write_config(
            path, name=bundle.name, broker=bundle.broker, source=source, private=private, fleet=fleet, has_bundle=True
        )
    config = load_config(path)
    files = config.credentials
    if (config.name, config.fleet, config.release_key) != (bundle.name, bundle.fleet, bundle.release_key) or not (
        files.ca and files.certificate
    ):
        raise MixresError(f"{path} exists, and was not made from a bundle for this device. Move it away first.")
    write_atomically(files.ca, bundle.ca.encode())
    write_atomically(files.certificate, (bundle.certificate + bundle.key.get_secret_value()).encode(), secret=True)
    return is_new


def write_unit(config: Path) -> Path:
    """Beside the config. It runs this Python as this user."""
    program = _quoted(sys.executable)
    arguments = f"-P -m mixres_device run --config {_quoted(str(config.resolve()))}".replace("$", "$$")
    text = Template(_template(UNIT_FILE)).substitute(user=getpass.getuser(), command=f"{program} {arguments}")
    write_atomically(path := config.resolve().with_name(UNIT_FILE), text.encode(errors="surrogateescape"))
    return path


def _template(name: str) -> str:
    return (resources.files(__package__) / "templates" / name).read_text("utf-8")


def _quoted(word: str) -> str:
    """systemd reads the same escapes as JSON writes, and gives % a meaning of its own."""
    return json.dumps(word, ensure_ascii=False).replace("%", "%%")
