"""Running a model file with onnxruntime."""

import os
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mixres_shared.errors import MixresError
from mixres_shared.signal.resolution import FULL
from mixres_shared.stream import Origin, Window
from mixres_shared.wire.model_card import ModelCard


def open_session(model: bytes) -> Any:
    """A session on one thread, which leaves a small device's other cores to capture."""
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # official builds report home unless this precedes the import
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = options.inter_op_num_threads = 1
    options.log_severity_level = 4
    return onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])


class Model:
    """Classifies at the finest resolution that the model was validated on."""

    def __init__(self, content: bytes) -> None:
        try:
            self._session = open_session(content)
            self.card = ModelCard.from_metadata(self._session.get_modelmeta().custom_metadata_map)
            self.stream = self.card.front_end.stream
            self.resolution = self.card.resolutions[0]
            self.classify([Window(Origin(0, 0, 1), np.zeros((len(self.stream.channels), *self.stream.shape)))])
        except MixresError:
            raise
        except Exception as error:  # onnxruntime's exceptions share no base class
            raise MixresError(f"onnxruntime cannot run the model: {' '.join(str(error).split())[:300]}") from None

    def classify(self, windows: Sequence[Window]) -> list[tuple[str, float]]:
        """Each window's label and the model's confidence in it."""
        inputs = np.stack([self._input(window) for window in windows])
        logits = self._session.run(None, {self._session.get_inputs()[0].name: inputs})[0]
        if logits.shape != (len(windows), len(self.card.labels)) or not np.isfinite(logits).all():
            raise MixresError("the model does not give one finite score for each of its labels")
        confidences = 1 / np.exp(logits - logits.max(axis=1, keepdims=True)).sum(axis=1)
        return [(self.card.labels[best], float(p)) for best, p in zip(logits.argmax(axis=1), confidences, strict=True)]

    def _input(self, window: Window) -> NDArray[np.float32]:
        if self.resolution == FULL:
            return self.card.front_end(window.samples, FULL.method)
        summary = self.resolution.summarise(Window(window.origin, window.samples), self.stream)
        return self.card.front_end(summary.values(self.stream), self.resolution.method)
