"""Writing files so that a crash or a power cut leaves either the old or the new, and locking folders."""

import fcntl
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

from mixres_shared.errors import MixresError

PARTIAL_SUFFIX = ".partial"


def sync(path: Path) -> None:
    """Flush a file's content, or a folder's list of names, to the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def write_atomically(path: Path, content: bytes, *, secret: bool = False, durable: bool = True) -> None:
    partial = path.with_name(f"{path.name}.{os.getpid()}{PARTIAL_SUFFIX}")
    try:
        descriptor = os.open(partial, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600 if secret else 0o666)
        with os.fdopen(descriptor, "wb") as file:
            file.write(content)
            file.flush()
            if durable:
                os.fsync(descriptor)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
    if durable:
        sync(path.parent)


@contextmanager
def locked(path: Path, *, if_taken: str | None = None) -> Iterator[None]:
    """Hold a lock that ends with the process. Waits for it, unless `if_taken` gives a message to raise."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("ab") as file:
        if if_taken is None:
            fcntl.flock(file, fcntl.LOCK_EX)
        elif not _try_lock(file, fcntl.LOCK_EX):
            time.sleep(0.2)  # `is_locked` holds it for a moment
            if not _try_lock(file, fcntl.LOCK_EX):
                raise MixresError(if_taken)
        yield


def is_locked(path: Path) -> bool:
    try:
        with path.open("rb") as file:
            return not _try_lock(file, fcntl.LOCK_SH)
    except FileNotFoundError:
        return False


def _try_lock(file: IO[bytes], how: int) -> bool:
    try:
        fcntl.flock(file, how | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True
