"""Reads the TOML files that people write: device configs, policies and recipes."""

import json
import tomllib
from pathlib import Path
from typing import Any

from mixres_shared.errors import MixresError

_MAX_BYTES = 1_000_000


def read_toml(path: Path) -> dict[str, Any]:
    """Parse a TOML file, which an editor may have saved as UTF-8 or UTF-16, with or without a byte-order mark."""
    with path.open("rb") as file:
        content = file.read(_MAX_BYTES + 1)
    if len(content) > _MAX_BYTES:
        raise MixresError(f"{path} is over {_MAX_BYTES:,} bytes, so it is no config.")
    try:
        return tomllib.loads(content.decode(json.detect_encoding(content)))
    except UnicodeDecodeError:
        raise MixresError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
    except tomllib.TOMLDecodeError as error:
        raise MixresError(f"{path} is not valid TOML: {error}.") from None
