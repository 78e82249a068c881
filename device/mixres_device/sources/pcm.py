"""Sound on standard input as `arecord` writes it: raw samples, or the same behind a WAV header."""

import struct
import threading
from collections.abc import Generator, Iterator
from dataclasses import replace
from itertools import chain
from typing import ClassVar, Literal

from mixres_device.sources.sound import WIDTHS, Sound, SoundSource
from mixres_device.sources.source import Surroundings
from mixres_device.sources.stdin import read_stdin
from mixres_shared.errors import MixresError

_WAV_FORMATS = {(1, 1, 8): "U8", (1, 2, 16): "S16_LE", (1, 3, 24): "S24_3LE", (1, 4, 24): "S24_LE"}
_WAV_FORMATS |= {(1, 4, 32): "S32_LE", (3, 4, 32): "FLOAT_LE"}
_WAV_EXTENSIBLE = 0xFFFE
_MAX_HEADER_BYTES = 2**20


class Pcm(SoundSource):
    type: Literal["pcm"] = "pcm"
    format: Literal["U8", "S16_LE", "S24_3LE", "S24_LE", "S32_LE", "FLOAT_LE"] = "S16_LE"
    reads_stdin: ClassVar[bool] = True

    @property
    def description(self) -> str:
        return "standard input"

    def _read(self, surroundings: Surroundings, closed: threading.Event) -> Generator[Sound, None, None]:
        pieces = read_stdin(closed)
        start = _fill(b"", 12, pieces)
        if start.startswith(b"RIFF") and start[8:12] == b"WAVE":
            first = _read_wav_header(start, pieces)
        elif rate_hz := self.rate_hz or surroundings.settings.rate_hz:
            first = Sound(self.format, self.channel_count, rate_hz, start)
        else:
            raise MixresError("raw samples do not say their rate; give the source a `rate_hz`")
        frame, rest = WIDTHS[first.format][0] * first.channels, b""
        for piece in chain([first.data], pieces):
            rest += piece
            if whole := len(rest) - len(rest) % frame:
                yield replace(first, data=rest[:whole])
                rest = rest[whole:]


def _fill(data: bytes, size: int, pieces: Iterator[bytes]) -> bytes:
    while len(data) < size and (piece := next(pieces, None)):
        data += piece
    return data


def _read_wav_header(data: bytes, pieces: Iterator[bytes]) -> Sound:
    """The first samples. The length in the header is ignored, as a writer to a pipe cannot know it."""
    at, found = 12, None
    while at < _MAX_HEADER_BYTES and len(data := _fill(data, at + 48, pieces)) >= at + 8:
        name, size = struct.unpack_from("<4sI", data, at)
        if name == b"data" and found is not None:
            return replace(found, data=data[at + 8 :])
        if name == b"fmt " and len(data) >= at + 34:
            tag, channels, rate_hz, _, frame, bits = struct.unpack_from("<HHIIHH", data, at + 8)
            tag = data[at + 32] if tag == _WAV_EXTENSIBLE else tag
            if channels and rate_hz and (kind := _WAV_FORMATS.get((tag, frame // channels, bits))):
                found = Sound(kind, channels, rate_hz)
        at += 8 + size + size % 2
    raise MixresError(f"its WAV header is damaged, or its format is none of {', '.join(WIDTHS)}")
