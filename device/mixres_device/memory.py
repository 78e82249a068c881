"""Library and allocator settings for a small device. The defaults trade tens of megabytes for speed on many cores."""

import ctypes
import os
import sys
from contextlib import suppress

_M_ARENA_MAX = -8


def keep_memory_small() -> None:
    """Call before NumPy is imported, and before any thread starts."""
    os.environ.setdefault("NUMPY_MADVISE_HUGEPAGE", "0")
    for cloud in ("azure", "gcs", "s3"):  # pyarrow does without these clients if they are missing, and they take 12 MB
        sys.modules[f"pyarrow._{cloud}fs"] = None  # type: ignore[assignment]
    with suppress(AttributeError):  # only glibc has it, and gives each thread a heap of its own
        ctypes.CDLL(None).mallopt(_M_ARENA_MAX, 1)
