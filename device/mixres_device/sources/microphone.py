"""A microphone, through PortAudio."""

import threading
from collections.abc import Generator
from typing import Any, Literal

from mixres_device.sources.sound import Sound, SoundSource
from mixres_device.sources.source import Surroundings
from mixres_shared.errors import MixresError
from mixres_shared.stream import Stream

_DEFAULT_RATE_HZ = 16_000
_PIECE_SECONDS = 0.1
_BUFFER_SECONDS = 0.5

_lock = threading.Lock()
_open_streams: set[Any] = set()


class Microphone(SoundSource):
    type: Literal["microphone"] = "microphone"
    device: str | int | None = None
    """Part of its name, or its number. By default, the system's default input."""

    @property
    def description(self) -> str:
        return "the microphone" if self.device is None else f"the microphone '{self.device}'"

    def stream(self, surroundings: Surroundings) -> Stream:
        _sounddevice()
        wanted = Sound("S16_LE", self.channel_count, self._rate_hz(surroundings))
        return surroundings.settings.stream_like(self._describe(wanted, iter(())), surroundings.stream_name)

    def _rate_hz(self, surroundings: Surroundings) -> float:
        return self.rate_hz or surroundings.settings.rate_hz or _DEFAULT_RATE_HZ

    def _read(self, surroundings: Surroundings, closed: threading.Event) -> Generator[Sound, None, None]:
        stream = self._open(self._rate_hz(surroundings))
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
