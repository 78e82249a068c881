"""The small files in which a device keeps what it was told."""

import logging
from pathlib import Path
from typing import TypeVar

from mixres_device.config import DeviceConfig
from mixres_shared.disk import write_atomically
from mixres_shared.errors import MixresError
from mixres_shared.wire.message import Damaged, Invalid, Message, NewerFormat
from mixres_shared.wire.signed import Document, Kind, verify

_log = logging.getLogger(__name__)
_Saved = TypeVar("_Saved", bound=Message)


def read_saved(path: Path, kind: type[_Saved]) -> _Saved:
    """A file that is missing or damaged reads as empty, and ingest sends again what it held."""
    try:
        return kind.decode(path.read_bytes())
    except NewerFormat as error:
        raise MixresError(f"Cannot open {path}: {error}.") from None
    except (Damaged, Invalid):
        _log.warning("%s was damaged, and is begun anew", path)
    except FileNotFoundError:
        pass
    return kind()


def save(path: Path, saved: Message) -> None:
    path.parent.mkdir(exist_ok=True)
    write_atomically(path, saved.encode())


def verify_for(config: DeviceConfig, kind: Kind, payload: bytes) -> tuple[Document, bytes]:
    """Also for what is read back from the disk."""
    if config.release_key is None:
        raise Invalid("this device has no release_key")
    document, content = verify(payload, config.release_key)
    if document.kind != kind or document.fleet != config.fleet or not document.targets.includes(config.name):
        raise Invalid("it was signed for another fleet, device or purpose")
    return document, content
