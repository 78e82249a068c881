"""Reading and writing the small JSON files in a device's state folder."""

import logging
from pathlib import Path
from typing import TypeVar

from mixres_shared.disk import write_atomically
from mixres_shared.errors import MixresError
from mixres_shared.wire.message import Damaged, Invalid, Message, NewerFormat

_log = logging.getLogger(__name__)
_State = TypeVar("_State", bound=Message)


def read_state(path: Path, kind: type[_State]) -> _State:
    """Read a state file. One that is missing or damaged reads as `kind()`, and one of a newer format is refused."""
    try:
        return kind.decode(path.read_bytes())
    except NewerFormat as error:
        raise MixresError(f"Cannot open {path}: {error}.") from None
    except (Damaged, Invalid):
        _log.warning("%s was damaged, so what it last held is lost", path)
    except FileNotFoundError:
        pass
    return kind()


def write_state(path: Path, state: Message) -> None:
    """Replace a state file, such that a power cut leaves either the old one or the new."""
    path.parent.mkdir(exist_ok=True)
    write_atomically(path, state.encode())
