"""The live sources of sound: a microphone through PortAudio, and raw samples or WAV on standard input."""

import struct
import threading
from collections.abc import Generator, Iterator
from dataclasses import dataclass, replace
from itertools import chain
from pathlib import Path
from typing import Any, ClassVar, Literal

import numpy as np
from pydantic import Field

from mixres_device.sources.lines import read_stdin
from mixres_device.sources.live import LiveSource, ReaderThread
from mixres_device.sources.source import SourceContext
from mixres_shared.errors import MixresError
from mixres_shared.recordings import Block, Recording
from mixres_shared.stream import MAX_CHANNELS, Samples, Stream

_WIDTHS = {"U8": (1, 1), "S16_LE": (2, 2), "S24_3LE": (3, 3), "S24_LE": (4, 3), "S32_LE": (4, 4), "FLOAT_LE": (4, 4)}
"""For each format, the bytes of one sample, and how many of them, from the low end, hold its value."""
_DEFAULT_RATE_HZ = 16_000
_PIECE_SECONDS = 0.1
_BUFFER_SECONDS = 0.5

_WAV_FORMATS = {(1, 1, 8): "U8", (1, 2, 16): "S16_LE", (1, 3, 24): "S24_3LE", (1, 4, 24): "S24_LE"}
"""The format for each WAV header's tag, bytes a sample and bits a sample."""
_WAV_FORMATS |= {(1, 4, 32): "S32_LE", (3, 4, 32): "FLOAT_LE"}
_WAV_EXTENSIBLE = 0xFFFE
_MAX_HEADER_BYTES = 2**20

_lock = threading.Lock()
_open_streams: set[Any] = set()
"""The PortAudio streams of this process. PortAudio may only be restarted while there are none."""


@dataclass(frozen=True)
class Sound:
    """A piece of sound, as whole frames of interleaved samples."""

    format: str
    channels: int
    rate_hz: float
    data: bytes = b""

    def __len__(self) -> int:
        return len(self.data)

    def samples(self) -> Samples:
        """Decode the piece to floats between −1 and 1, with the shape [channels, samples]."""
        width, used = _WIDTHS[self.format]
        if self.format == "FLOAT_LE":
            values = np.frombuffer(self.data, "<f4").astype(np.float64)
        elif self.format == "U8":
            values = np.frombuffer(self.data, np.uint8) / 128 - 1
        else:
            words = np.zeros((len(self.data) // width, 4), np.uint8)
            words[:, -used:] = np.frombuffer(self.data, np.uint8).reshape(-1, width)[:, :used]
            values = words.view("<i4") / 2**31
        return np.ascontiguousarray(values.reshape(-1, self.channels).T)


class SoundSource(LiveSource):
    """A live source whose pieces are `Sound`."""

    channel_count: int = Field(default=1, ge=1, le=MAX_CHANNELS)

    def _recording(self, reader: ReaderThread[Sound], context: SourceContext) -> Recording | None:
        first = next(reader.peek(), None)
        return None if first is None else self._describe(first, (Block(sound.samples()) for sound in reader))

    def _describe(self, sound: Sound, blocks: Iterator[Block]) -> Recording:
        names = tuple(f"ch{index}" for index in range(sound.channels))
        return Recording(Path(self.description), "audio", names, ("",) * len(names), sound.rate_hz, lambda: blocks)


class Microphone(SoundSource):
    """Records 16-bit sound from an input device through PortAudio."""

    type: Literal["microphone"] = "microphone"
    device: str | int | None = None
    """Part of the input's name, or its number. By default, it is the system's default input."""

    @property
    def description(self) -> str:
        return "the microphone" if self.device is None else f"the microphone '{self.device}'"

    def stream(self, context: SourceContext) -> Stream:
        _sounddevice()
        wanted = Sound("S16_LE", self.channel_count, self._rate_hz(context))
        return context.settings.stream_like(self._describe(wanted, iter(())), context.stream_name)

    def _rate_hz(self, context: SourceContext) -> float:
        return self.rate_hz or context.settings.rate_hz or _DEFAULT_RATE_HZ

    def _read(self, context: SourceContext, closed: threading.Event) -> Generator[Sound, None, None]:
        stream = self._open(self._rate_hz(context))
        try:
            stream.start()
            frames = max(1, round(_PIECE_SECONDS * stream.samplerate))
            while not closed.is_set():
                # Reading more than is there would wait for ever on a microphone that has gone quiet.
                if not (available := stream.read_available):
                    closed.wait(_PIECE_SECONDS / 2)
                    continue
                data, has_overflowed = stream.read(min(available, 10 * frames))
                if has_overflowed:
                    raise MixresError("samples were lost, as the system did not keep up")
                yield Sound("S16_LE", self.channel_count, round(stream.samplerate), bytes(data))
                if available < frames:
                    closed.wait(_PIECE_SECONDS / 2)
        finally:
            with _lock:
                stream.close()
                _open_streams.discard(stream)

    def _open(self, rate_hz: float) -> Any:
        sounddevice = _sounddevice()
        settings = {"device": self.device, "channels": self.channel_count, "dtype": "int16"}
        with _lock:
            if not _open_streams:  # PortAudio lists devices only when it starts, and this is its way to start again
                sounddevice._terminate()
                sounddevice._initialize()
            try:
                try:
                    sounddevice.check_input_settings(samplerate=rate_hz, **settings)
                except sounddevice.PortAudioError:  # many run at one rate only, and windows are resampled
                    rate_hz = sounddevice.query_devices(self.device, "input")["default_samplerate"]
                stream = sounddevice.RawInputStream(samplerate=rate_hz, latency=_BUFFER_SECONDS, **settings)
            except (sounddevice.PortAudioError, ValueError) as error:
                inputs = [each["name"] for each in sounddevice.query_devices() if each["max_input_channels"]]
                advice = f"Set `device` to one of: {'; '.join(inputs)}" if inputs else "No input is plugged in"
                raise MixresError(f"cannot open it ({str(error).splitlines()[0].rstrip(':')}). {advice}") from None
            _open_streams.add(stream)
        return stream


def _sounddevice() -> Any:
    try:
        import sounddevice
    except OSError:
        raise MixresError("A microphone needs PortAudio. On a Pi, run: sudo apt install libportaudio2") from None
    return sounddevice


class Pcm(SoundSource):
    """Reads sound from standard input, as raw samples or as WAV."""

    type: Literal["pcm"] = "pcm"
    format: Literal["U8", "S16_LE", "S24_3LE", "S24_LE", "S32_LE", "FLOAT_LE"] = "S16_LE"
    reads_stdin: ClassVar[bool] = True

    @property
    def description(self) -> str:
        return "standard input"

    def _read(self, context: SourceContext, closed: threading.Event) -> Generator[Sound, None, None]:
        pieces = read_stdin(closed)
        start = _fill(b"", 12, pieces)
        if start.startswith(b"RIFF") and start[8:12] == b"WAVE":
            first = _read_wav_header(start, pieces)
        elif rate_hz := self.rate_hz or context.settings.rate_hz:
            first = Sound(self.format, self.channel_count, rate_hz, start)
        else:
            raise MixresError("raw samples do not say their rate; give the source a `rate_hz`")
        frame, rest = _WIDTHS[first.format][0] * first.channels, b""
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
    """Read a WAV header, and return the first samples. Its length is ignored, as a writer to a pipe cannot know it."""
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
    raise MixresError(f"its WAV header is damaged, or its format is none of {', '.join(_WIDTHS)}")
