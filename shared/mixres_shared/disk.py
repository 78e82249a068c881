"""Atomic writes, private folders and file locks."""

import fcntl
import os
import stat
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO

from mixres_shared.errors import MixresError

PARTIAL_SUFFIX = ".partial"
"""A file has this suffix while it is being written, so one that is found later was left by a crash."""


def sync(path: Path) -> None:
    """Flush a file's content, or a folder's list of names, to the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def write_atomically(path: Path, content: bytes, *, secret: bool = False, durable: bool = True) -> None:
    """Replace a file so that a crash leaves either all of its old content or all of the new.

    Only its owner can read a `secret` file. A `durable` write is flushed to the disk, so it also survives a power cut.
    """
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


def close_to_others(path: Path) -> bool:
    """Restrict a file or folder to its owner if all users have access, and return whether they now have none.

    One that is open only to its group was shared on purpose, and stays so. Another user's is never changed.
    """
    found = path.stat()
    if found.st_mode & stat.S_IRWXO and found.st_uid == os.geteuid():
        with suppress(OSError):  # such as on a read-only mount
            path.chmod(stat.S_IMODE(found.st_mode) & ~(stat.S_IRWXG | stat.S_IRWXO))
    return not path.stat().st_mode & stat.S_IRWXO


def make_private_folder(path: Path) -> None:
    """Make a folder that only this user can enter. One that exists already is left as it is."""
    path.mkdir(mode=0o700, parents=True, exist_ok=True)


@contextmanager
def locked(path: Path, *, if_taken: str | None = None) -> Iterator[None]:
    """Hold an exclusive lock on a file, which the system releases if the process dies.

    If another process holds it, wait, or raise MixresError with the message `if_taken` if there is one. A missing
    folder is created, private to this user.
    """
    make_private_folder(path.parent)
    with path.open("ab") as file:
        if if_taken is None:
            fcntl.flock(file, fcntl.LOCK_EX)
        elif not _try_lock(file, fcntl.LOCK_EX):
            time.sleep(0.2)  # `is_locked` holds it for a moment
            if not _try_lock(file, fcntl.LOCK_EX):
                raise MixresError(if_taken)
        yield


def is_locked(path: Path) -> bool:
    """Return whether any process holds the lock that `locked` takes on this file."""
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
