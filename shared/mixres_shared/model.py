"""An exported model: the card in its ONNX metadata, and running it with onnxruntime."""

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

_FORMAT = 2
"""Format 2 added the stream's hop. A model without one is written as format 1, which every device can read."""
_TEXTS = TypeAdapter(tuple[Text, ...])
_SUBMESSAGES = {
    "model": {7: "graph", 20: "training", 25: "function"},
    "training": {1: "graph", 2: "graph"},
    "function": {7: "node", 11: "attribute"},
    "graph": {1: "node", 5: "tensor", 15: "sparse"},
    "node": {5: "attribute"},
    "attribute": {5: "tensor", 6: "graph", 10: "tensor", 11: "graph", 22: "sparse", 23: "sparse"},
    "sparse": {1: "tensor", 2: "tensor"},
    "tensor": {},
}
"""For each kind of message in onnx.proto, the numbers and kinds of the fields that can lead to a tensor."""
_EXTERNAL_DATA = 13
"""The number of the field in which a tensor names the file that holds its data."""


@dataclass(frozen=True)
class ModelCard:
    """All that a device must know to use a model, which the ONNX file carries in its metadata."""

    labels: tuple[str, ...]
    """The name of each class, in the order of the logits."""
    front_end: FrontEnd
    resolutions: tuple[Resolution, ...]
    """The resolutions that the model was validated on, the finest first."""

    def to_metadata(self) -> dict[str, str]:
        """Return the card as the keys and values of ONNX metadata."""
        spectrum = self.front_end.spectrum
        return {
            "format": str(_FORMAT if self.front_end.stream.hop else 1),
            "labels": json.dumps(self.labels),
            "view": self.front_end.view,
            "stream": self.front_end.stream.model_dump_json(),
            "front_end": spectrum.model_dump_json() if spectrum else "{}",
            "resolutions": json.dumps([str(resolution) for resolution in self.resolutions]),
        }

    @classmethod
    def from_metadata(cls, metadata: Mapping[str, str]) -> Self:
        """Read a card from ONNX metadata. Raises MixresError if it is missing or has a newer format."""
        try:
            if (version := int(metadata["format"])) > _FORMAT:
                raise MixresError(f"the model has format {version}, and this mixres reads {_FORMAT}; upgrade it")
            spectrum = json.loads(metadata["front_end"]) or None
            front_end = FrontEnd(stream=json.loads(metadata["stream"]), spectrum=spectrum)
            finest, *others = map(parse_resolution, _TEXTS.validate_json(metadata["resolutions"]))
            return cls(_TEXTS.validate_json(metadata["labels"]), front_end, (finest, *others))
        except MixresError:
            raise
        except (KeyError, ValueError):
            raise MixresError("the model lacks the metadata that `trainer fit` writes") from None


def open_session(model: bytes, threads: int = 1) -> Any:
    """Load a model into onnxruntime. The default of one thread leaves a small device's other cores to capture."""
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # official builds report home unless this precedes the import
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.inter_op_num_threads = threads, 1
    options.enable_cpu_mem_arena = False  # an arena never gives memory back
    options.log_severity_level = 4
    return onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])


class Model:
    """A classifier that is loaded from the bytes of an ONNX file, and has been run once to prove that it works.

    `resolutions` holds those of its validated resolutions that `is_allowed` accepts, the finest first.
    """

    def __init__(self, content: bytes, is_allowed: Callable[[Resolution], bool] = lambda _: True) -> None:
        _check_self_contained(content)
        with _runtime_errors():
            self._session = open_session(content)
            self._options = sys.modules["onnxruntime"].RunOptions()
            self.card = ModelCard.from_metadata(self._session.get_modelmeta().custom_metadata_map)
            self.stream = self.card.front_end.stream
            self.resolutions = list(filter(is_allowed, self.card.resolutions))
            if not self.resolutions:
                raise MixresError("the model was not trained on any resolution within this private device's ceiling")
            self.classify([Window(Origin(0, 0, 1), np.zeros((len(self.stream.channels), *self.stream.shape)))])

    def classify(self, windows: Sequence[Window], resolution: Resolution | None = None) -> list[tuple[str, float]]:
        """Return each window's label and its probability. By default, classify at the finest allowed resolution."""
        resolution = resolution or self.resolutions[0]
        logits = self.logits(np.stack([self.card.front_end.at(resolution, window.samples) for window in windows]))
        confidences = 1 / np.exp(logits - logits.max(axis=1, keepdims=True)).sum(axis=1)
        return [(self.card.labels[best], float(p)) for best, p in zip(logits.argmax(axis=1), confidences, strict=True)]

    def logits(self, inputs: NDArray[np.float32]) -> NDArray[np.float32]:
        """Run the model on inputs of shape [windows, channels, ...], and return logits of shape [windows, labels]."""
        with _runtime_errors():
            self._options.terminate = False
            feed = {self._session.get_inputs()[0].name: inputs}
            logits: NDArray[np.float32] = self._session.run(None, feed, self._options)[0]
            if logits.shape != (len(inputs), len(self.card.labels)) or not np.isfinite(logits).all():
                raise MixresError("the model does not give one finite score for each of its labels")
        return logits

    def interrupt(self) -> None:
        """Make the run that another thread has under way fail at once."""
        self._options.terminate = True


@contextmanager
def _runtime_errors() -> Iterator[None]:
    """Turn whatever onnxruntime raises into a MixresError of one line."""
    try:
        yield
    except MixresError:
        raise
    except Exception as error:  # onnxruntime's exceptions share no base class
        raise MixresError(f"onnxruntime cannot run the model: {' '.join(str(error).split())[:300]}") from None


def _check_self_contained(model: bytes) -> None:
    """Raise MixresError if any tensor keeps its data in another file, which onnxruntime might then read.

    Devices do not install the onnx package, so the model is parsed without its schema, by field numbers.
    """
    # This is imported here so that an agent without a model is spared its 3 MB.
    from google.protobuf import empty_pb2, message, unknown_fields  # type: ignore[import-untyped]

    waiting = [("model", model)]
    try:
        while waiting:
            kind, content = waiting.pop()
            for field in unknown_fields.UnknownFieldSet(empty_pb2.Empty.FromString(content)):
                if kind == "tensor" and field.field_number == _EXTERNAL_DATA:
                    raise MixresError("it refers to outside files, and a model must be one file")
                if field.field_number in _SUBMESSAGES[kind] and isinstance(field.data, bytes):
                    waiting.append((_SUBMESSAGES[kind][field.field_number], field.data))
    except message.DecodeError:
        raise MixresError("it is no ONNX file") from None
