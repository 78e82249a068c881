"""Allocator settings for a small device. The defaults trade tens of megabytes for speed on many cores."""

import ctypes
import os
from contextlib import suppress

_M_ARENA_MAX = -8


def keep_memory_small() -> None:
    """Call before NumPy is imported, and before any thread starts."""
    os.environ.setdefault("NUMPY_MADVISE_HUGEPAGE", "0")
    with suppress(AttributeError):  # only glibc has it, and gives each thread a heap of its own
        ctypes.CDLL(None).mallopt(_M_ARENA_MAX, 1)
