"""The releases that a device runs. Each is kept as it came, signature and all, and checked again at each start."""

import logging
from dataclasses import dataclass

from mixres_device.ceiling import Ceiling
from mixres_device.config import DeviceConfig
from mixres_shared.disk import write_atomically
from mixres_shared.errors import MixresError
from mixres_shared.model import Model
from mixres_shared.stream import Stream
from mixres_shared.wire.control import Refusal
from mixres_shared.wire.message import Damaged, Invalid
from mixres_shared.wire.signed import Document, Envelope, verify

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Release:
    number: int
    model: Model


class Releases:
    def __init__(self, config: DeviceConfig) -> None:
        self._config = config
        self._folder = config.state / "releases"
        self._streams: dict[str, Stream] = {}
        self.running: dict[str, Release] = {}
        self.refusals: dict[str, Refusal] = {}

    def add_stream(self, stream: Stream) -> None:
        """Begin to take releases for a stream, with the one that an earlier run kept."""
        if self._config.release_key is None:
            return
        path = self._folder / f"{stream.name}.release"
        self.running.pop(stream.name, None)
        try:
            self.running[stream.name] = self._load(*verify(path.read_bytes(), self._config.release_key), stream)
        except FileNotFoundError:
            pass
        except (MixresError, OSError) as error:
            _log.warning("%s does not run the release in %s: %s", self._config.name, path, error)
        self._streams = self._streams | {stream.name: stream}

    def numbers(self) -> dict[str, int]:
        return {name: self.running[name].number if name in self.running else 0 for name in self._streams}

    def offer(self, payload: bytes) -> None:
        """Switch to a release if it is sound and new. If not, the current model keeps running."""
        claim = _claim(payload)
        if claim is None or self._config.release_key is None or claim.stream not in self._streams:
            return
        if claim.number <= self.numbers()[claim.stream]:
            return
        try:
            release = self._load(*verify(payload, self._config.release_key), self._streams[claim.stream])
            self._folder.mkdir(exist_ok=True)
            write_atomically(self._folder / f"{claim.stream}.release", payload)
        except (MixresError, OSError) as error:
            _log.warning("%s refused release %d: %s", self._config.name, claim.number, error)
            self.refusals[claim.stream] = Refusal(number=claim.number, reason=str(error)[:500])
            return
        self.running[claim.stream] = release
        self.refusals.pop(claim.stream, None)
        _log.info("%s verified release %d, and runs it on '%s'", self._config.name, claim.number, claim.stream)

    def _load(self, document: Document, content: bytes, stream: Stream) -> Release:
        is_ours = document.fleet == self._config.fleet and document.is_for(self._config.name)
        if not is_ours or document.stream != stream.name:
            raise Invalid("it was signed for another fleet, device or stream")
        model = Model(content, Ceiling(self._config, stream).allows_model)
        if not model.stream.matches(stream):
            raise Invalid(f"the model reads {model.stream}, but the stream has {stream}")
        return Release(document.number, model)


def _claim(payload: bytes) -> Document | None:
    """What a payload says that it is, before any check of its signature."""
    try:
        return Document.model_validate_json(Envelope.decode(payload).document)
    except Damaged:  # ingest sends it again
        return None
    except ValueError as error:
        _log.warning("passed over a release that cannot be read: %s", str(error).splitlines()[0])
        return None
