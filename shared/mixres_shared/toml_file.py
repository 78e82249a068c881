"""Reading a TOML file as editors save it."""

import codecs
import tomllib
from pathlib import Path
from typing import Any

from mixres_shared.errors import MixresError

_MAX_BYTES = 1_000_000


def read_toml(path: Path) -> dict[str, Any]:
    with path.open("rb") as file:
        content = file.read(_MAX_BYTES + 1)
    if len(content) > _MAX_BYTES:
        raise MixresError(f"{path} is over {_MAX_BYTES:,} bytes, so it is no config.")
    try:
        is_wide = content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
        return tomllib.loads(content.decode("utf-16" if is_wide else "utf-8-sig"))
    except UnicodeDecodeError:
        raise MixresError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
    except tomllib.TOMLDecodeError as error:
        raise MixresError(f"{path} is not valid TOML: {error}.") from None
