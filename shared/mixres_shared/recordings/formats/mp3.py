"""An MP3 file that does not state its length, as when it was written to a pipe or was joined from several.

libsndfile guesses such a file's length from the size of its first frame, and stops there. So it is shown a file that
seems far longer, and reads until the bytes run out.
"""

import io
import os
import re
import struct
from pathlib import Path
from typing import Any

_SEEMING_FACTOR = 64
"""No frame is this many times the size of another."""
_END_TAG_BYTES = 128
_MOST_TAGS = 8
_FRAME = re.compile(rb"\xff[\xe2-\xe7\xf2-\xf7\xfa-\xff]")
_LENGTH_TAG = re.compile(rb"(?:Xing|Info)\0\0\0[\x03\x07\x0b\x0f](.{8})", re.DOTALL)
"""The first frame's note of how many frames and bytes the file has."""


class EndlessMp3(io.FileIO):
    """An MP3 file that seems longer than it is, and whose wrong note of its length, if it has one, is blanked."""

    def __init__(self, path: Path, wrong_tag_at: int | None) -> None:
        super().__init__(os.open(path, os.O_RDONLY))  # Without a name, whose suffix could have a say in the format.
        self._wrong_tag_at, self._seeming_size = wrong_tag_at, _SEEMING_FACTOR * path.stat().st_size

    def seek(self, offset: int, whence: int = os.SEEK_SET, /) -> int:
        return super().seek(self._seeming_size + offset) if whence == os.SEEK_END else super().seek(offset, whence)

    def readinto(self, buffer: Any, /) -> int:
        at = self.tell()
        if at == self._seeming_size - _END_TAG_BYTES:  # The decoder looks here for a tag, and must find some bytes.
            buffer[:] = bytes(len(buffer))
            return len(buffer)
        count = super().readinto(buffer) or 0
        if self._wrong_tag_at is not None and at <= self._wrong_tag_at < at + count:
            buffer[self._wrong_tag_at - at : self._wrong_tag_at - at + 1] = b"\0"
        return count


def without_length(path: Path) -> EndlessMp3 | None:
    """Open an MP3 file whose length is missing or stale. Return None for one that states it, and any other file."""
    with path.open("rb") as file:
        start = 0
        for _ in range(_MOST_TAGS):
            file.seek(start)
            if not (head := file.read(64)).startswith(b"ID3"):
                break
            start += 10 + sum(byte << 7 * place for place, byte in enumerate(head[9:5:-1]))
        if not _FRAME.match(head):
            return None
        if not (tag := _LENGTH_TAG.search(head)):
            return EndlessMp3(path, None)
        frames, size = struct.unpack(">II", tag[1])
        file.seek(start + size)
        after = file.read(2 * _END_TAG_BYTES).removeprefix(b"TAG")
    goes_on = any(_FRAME.match(after, at) or after.startswith(b"ID3", at) for at in (0, _END_TAG_BYTES - 3))
    return EndlessMp3(path, start + tag.start()) if goes_on or not frames else None
