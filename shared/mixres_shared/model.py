"""A model file: the card in its metadata, the check that it is self-contained, and running it with onnxruntime.

Devices do without the onnx package, so this walks the protobuf encoding itself, by the field numbers of onnx.proto.
"""

import json
import os
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray
from pydantic import TypeAdapter

from mixres_shared.errors import MixresError
from mixres_shared.signal.front_end import FrontEnd
from mixres_shared.signal.resolution import Resolution, parse_resolution
from mixres_shared.stream import Origin, Text, Window

_FORMAT = 1
_TEXTS = TypeAdapter(tuple[Text, ...])
_HOLDS = {
    "model": {7: "graph", 20: "training", 25: "function"},
    "training": {1: "graph", 2: "graph"},
    "function": {7: "node", 11: "attribute"},
    "graph": {1: "node", 5: "tensor", 15: "sparse"},
    "node": {5: "attribute"},
    "attribute": {5: "tensor", 6: "graph", 10: "tensor", 11: "graph", 22: "sparse", 23: "sparse"},
    "sparse": {1: "tensor", 2: "tensor"},
    "tensor": {},
}
_EXTERNAL_DATA = 13
_VARINT, _LENGTH = 0, 2
_FIXED_BYTES = {1: 8, 5: 4}


@dataclass(frozen=True)
class ModelCard:
    labels: tuple[str, ...]
    front_end: FrontEnd
    resolutions: tuple[Resolution, ...]
    """Those that the model was validated on, the finest first."""

    def to_metadata(self) -> dict[str, str]:
        spectrum = self.front_end.spectrum
        return {
            "format": str(_FORMAT),
            "labels": json.dumps(self.labels),
            "view": self.front_end.view,
            "stream": self.front_end.stream.model_dump_json(),
            "front_end": spectrum.model_dump_json() if spectrum else "{}",
            "resolutions": json.dumps([str(resolution) for resolution in self.resolutions]),
        }

    @classmethod
    def from_metadata(cls, metadata: Mapping[str, str]) -> Self:
        try:
            if (version := int(metadata["format"])) > _FORMAT:
                raise MixresError(f"the model has format {version}, and this mixres reads {_FORMAT}; upgrade it")
            front_end = {
                "stream": json.loads(metadata["stream"]),
                "spectrum": json.loads(metadata["front_end"]) or None,
            }
            finest, *others = map(parse_resolution, _TEXTS.validate_json(metadata["resolutions"]))
            return cls(_TEXTS.validate_json(metadata["labels"]), FrontEnd.model_validate(front_end), (finest, *others))
        except MixresError:
            raise
        except (KeyError, ValueError):
            raise MixresError("the model lacks the metadata that `trainer fit` writes") from None


def open_session(model: bytes, threads: int = 1) -> Any:
    """By default on one thread, which leaves a small device's other cores to capture."""
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # official builds report home unless this precedes the import
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.inter_op_num_threads = threads, 1
    options.enable_cpu_mem_arena = False  # an arena never gives memory back
    options.log_severity_level = 4
    return onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])


class Model:
    """By default it classifies at the finest resolution that it was validated on, of those that it is allowed."""

    def __init__(self, content: bytes, is_allowed: Callable[[Resolution], bool] = lambda _: True) -> None:
        check_self_contained(content)
        with _explained():
            self._session = open_session(content)
            self._options = sys.modules["onnxruntime"].RunOptions()
            self.card = ModelCard.from_metadata(self._session.get_modelmeta().custom_metadata_map)
            self.stream = self.card.front_end.stream
            self.resolutions = list(filter(is_allowed, self.card.resolutions))
            if not self.resolutions:
                raise MixresError("the model was not validated on any resolution that this device's ceiling allows")
            self.classify([Window(Origin(0, 0, 1), np.zeros((len(self.stream.channels), *self.stream.shape)))])

    def classify(self, windows: Sequence[Window], resolution: Resolution | None = None) -> list[tuple[str, float]]:
        """Each window's label and the model's confidence in it."""
        resolution = resolution or self.resolutions[0]
        logits = self.logits(np.stack([self.card.front_end.at(resolution, window.samples) for window in windows]))
        confidences = 1 / np.exp(logits - logits.max(axis=1, keepdims=True)).sum(axis=1)
        return [(self.card.labels[best], float(p)) for best, p in zip(logits.argmax(axis=1), confidences, strict=True)]

    def logits(self, inputs: NDArray[np.float32]) -> NDArray[np.float32]:
        with _explained():
            self._options.terminate = False
            feed = {self._session.get_inputs()[0].name: inputs}
            logits: NDArray[np.float32] = self._session.run(None, feed, self._options)[0]
            if logits.shape != (len(inputs), len(self.card.labels)) or not np.isfinite(logits).all():
                raise MixresError("the model does not give one finite score for each of its labels")
        return logits

    def interrupt(self) -> None:
        """From another thread: make the run that is under way fail."""
        self._options.terminate = True


@contextmanager
def _explained() -> Iterator[None]:
    try:
        yield
    except MixresError:
        raise
    except Exception as error:  # onnxruntime's exceptions share no base class
        raise MixresError(f"onnxruntime cannot run the model: {' '.join(str(error).split())[:300]}") from None


def check_self_contained(model: bytes) -> None:
    waiting = [("model", memoryview(model))]
    try:
        while waiting:
            kind, message = waiting.pop()
            for number, body in _nested(message):
                if kind == "tensor" and number == _EXTERNAL_DATA:
                    raise MixresError("it refers to outside files, and a model must be one file")
                if number in _HOLDS[kind]:
                    waiting.append((_HOLDS[kind][number], body))
    except (IndexError, KeyError):
        raise MixresError("it is no ONNX file") from None


def _nested(message: memoryview) -> Iterator[tuple[int, memoryview]]:
    """The fields that have a length, by number."""
    at = 0
    while at < len(message):
        tag, at = _varint(message, at)
        if tag & 7 == _VARINT:
            _, at = _varint(message, at)
        elif tag & 7 == _LENGTH:
            length, at = _varint(message, at)
            yield tag >> 3, message[at : at + length]
            at += length
        else:
            at += _FIXED_BYTES[tag & 7]
    if at > len(message):
        raise IndexError


def _varint(message: memoryview, at: int) -> tuple[int, int]:
    value = 0
    for count in range(10):
        value |= (message[at + count] & 127) << 7 * count
        if message[at + count] < 128:
            return value, at + count + 1
    raise IndexError
