"""Reading a file by way of a temporary copy of what it holds, and the limits on unpacking one."""

import shutil
import tempfile
import weakref
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from zipfile import ZipInfo

from mixres_shared.errors import MixresError
from mixres_shared.recordings.recording import Block, Recording

MAX_MEMBERS = 10_000
MAX_UNPACKED_BYTES = 8 << 30
MAX_PACKING = 100
"""How many times its packed size an archive may unpack to, if that is more than `_HARMLESS_BYTES`."""
_HARMLESS_BYTES = 32 << 20


def check_packing(members: Sequence[ZipInfo]) -> None:
    """Raise MixresError if a zip archive is locked or unpacks to too much. zipfile holds members to their sizes."""
    unpacked, packed = sum(each.file_size for each in members), sum(each.compress_size for each in members)
    if len(members) > MAX_MEMBERS:
        raise MixresError(f"it holds more than the limit of {MAX_MEMBERS:,} files; unpack it first")
    if unpacked > MAX_UNPACKED_BYTES:
        raise MixresError(f"it unpacks to more than the limit of {MAX_UNPACKED_BYTES >> 30} GiB")
    if unpacked > max(_HARMLESS_BYTES, MAX_PACKING * packed):
        raise MixresError(f"it unpacks to {unpacked:,} bytes, more than the limit of {MAX_PACKING} times its size")
    if any(each.flag_bits & 1 for each in members):
        raise MixresError("it is locked with a password; unpack it first")


class Scratch:
    """A private temporary folder, which is removed once nothing refers to this object."""

    def __init__(self) -> None:
        self.folder = Path(tempfile.mkdtemp(prefix="mixres-"))
        weakref.finalize(self, shutil.rmtree, self.folder, ignore_errors=True)

    def stand_in(self, recording: Recording, path: Path, warnings: Sequence[str]) -> Recording:
        """Return a recording in this folder as that of `path`. The folder stays for as long as the result does."""

        def blocks(_kept: Scratch = self) -> Iterator[Block]:
            yield from recording.blocks()

        recording.warnings[:0] = warnings
        return replace(recording, path=path, blocks=blocks)
