"""Where a WAV file's samples really lie, and what its other chunks say. libsndfile tells neither.

A recorder writes the size of the samples into the header when it closes the file. If it loses power first, that size
is zero or stale, and the samples run on to the end of the file.
"""

import io
import re
import struct
from collections.abc import Iterator
from dataclasses import dataclass
from typing import BinaryIO

import numpy as np
import soundfile
from numpy.typing import NDArray

_MOST_CHUNKS = 64
_MOST_CHUNK_BYTES = 1 << 16
_UNKNOWN_SIZE = 2**32 - 1
_CHUNK_NAME = re.compile(rb"\w[\w ]{3}")
_KNOWN_TRAILER = re.compile(rb"LIST|guan|wamd|JUNK|[iI][dD]3[ \2-\4]|cue |bext|iXML|TAG|APETAGEX|RIFF")
_SUBTYPES = {(1, 1): "PCM_U8", (1, 2): "PCM_16", (1, 3): "PCM_24", (1, 4): "PCM_32"}
_SUBTYPES |= {(3, 4): "FLOAT", (3, 8): "DOUBLE", (6, 1): "ALAW", (7, 1): "ULAW"}
"""libsndfile's name for each encoding that has no blocks, by its number in the header and its bytes for a sample."""
_EXTENSIBLE = 0xFFFE
_SCAN_BYTES = 1 << 20


@dataclass(frozen=True)
class Wav:
    """The place of a WAV file's samples, in bytes, and the start of each of its other chunks, by name."""

    start: int
    size: int
    is_unclosed: bool
    """Whether the samples run on past the size that the header states."""
    chunks: dict[bytes, bytes]

    @property
    def form(self) -> tuple[str | None, int, int, int]:
        """libsndfile's name for the encoding if it is a plain one, the channels, the rate and the bytes of a frame."""
        header = self.chunks.get(b"fmt ", b"").ljust(26, b"\0")
        number, channels, rate_hz, frame_bytes, extended = struct.unpack_from("<HHI4xH10xH", header)
        key = (extended if number == _EXTENSIBLE else number, frame_bytes // max(1, channels))
        return _SUBTYPES.get(key) if rate_hz and channels else None, channels, rate_hz, frame_bytes

    def frames(self, file: BinaryIO, count: int) -> Iterator[NDArray[np.float64]]:
        """Yield all the samples of a plain encoding as [frames, channels], `count` frames at a time."""
        subtype, channels, rate_hz, frame_bytes = self.form
        file.seek(self.start)
        for done in range(0, self.size - frame_bytes + 1, count * frame_bytes):
            piece = io.BytesIO(file.read(min(count * frame_bytes, self.size - done)))
            with soundfile.SoundFile(piece, "r", rate_hz, channels, subtype, "LITTLE", "RAW") as sound:
                yield sound.read(always_2d=True)


def find_samples(file: BinaryIO) -> Wav | None:
    """Walk through a WAV file's chunks. Return None for any other file, or if there is no chunk of samples."""
    end = file.seek(0, io.SEEK_END)
    file.seek(0)
    if not re.fullmatch(rb"(RIFF|RF64).{4}WAVE", file.read(12), re.DOTALL):
        return None
    chunks: dict[bytes, bytes] = {}
    found = None
    for _ in range(_MOST_CHUNKS):
        if len(header := file.read(8)) < 8:
            break
        (name, size), start = struct.unpack("<4sI", header), file.tell()
        if name == b"data" and found is None:
            if size == _UNKNOWN_SIZE and len(chunks.get(b"ds64", b"")) >= 16:
                (size,) = struct.unpack_from("<Q", chunks[b"ds64"], 8)
            is_unclosed = start + size < end and _runs_on(file, start + size, end)
            size = end - start if is_unclosed else min(size, end - start)
            found = Wav(start, size, is_unclosed, chunks)
        else:
            chunks[name] = chunks.get(name, b"") + file.read(min(size, _MOST_CHUNK_BYTES))
        file.seek(start + size)
        if size % 2 and file.read(1).strip(b"\0"):  # A byte should pad an odd size, but some programs leave it out.
            file.seek(start + size)
    return found


def _runs_on(file: BinaryIO, at: int, end: int) -> bool:
    """Return whether what follows the stated end of the samples is neither a chunk, nor a tag, nor padding."""
    for place in (at, at + 1):
        file.seek(place)
        header = file.read(8)
        if len(header) < 8 or _KNOWN_TRAILER.match(header):
            return False
        if _CHUNK_NAME.match(header) and place + 8 + int.from_bytes(header[4:], "little") <= end + 1:
            return False
    file.seek(at)
    return any(piece.strip(b"\0") for piece in iter(lambda: file.read(_SCAN_BYTES), b""))
