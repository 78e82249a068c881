"""Named arrays as .npz archives. Pickling is off, so reading a run from elsewhere cannot execute code."""

import io
import zipfile
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mixres_shared.errors import MixresError


def pack(arrays: Mapping[str, NDArray[Any]]) -> bytes:
    """Return the content of an .npz file that holds these arrays."""
    np.savez(file := io.BytesIO(), allow_pickle=False, **arrays)
    return file.getvalue()


def unpack(path: Path) -> dict[str, NDArray[Any]]:
    """Read all the arrays of an .npz file, or raise MixresError if it is missing or damaged."""
    try:
        with path.open("rb") as file, np.load(file, allow_pickle=False) as archive:
            return {name: archive[name] for name in archive.files}
    except FileNotFoundError:
        raise MixresError(f"{path} is missing. Restore it, or fit again.") from None
    except (EOFError, ValueError, TypeError, NotImplementedError, zipfile.BadZipFile, zlib.error):
        raise MixresError(f"{path} is damaged. Restore it, or remove its run and fit again.") from None
