"""Running a model file with onnxruntime."""

import os
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from mixres_shared.errors import MixresError
from mixres_shared.signal.resolution import Resolution
from mixres_shared.stream import Origin, Window
from mixres_shared.wire.model_card import ModelCard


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
    """Classifies at the finest resolution that the model was validated on, of those that it is allowed."""

    def __init__(self, content: bytes, is_allowed: Callable[[Resolution], bool] = lambda _: True) -> None:
        try:
            self._session = open_session(content)
            self.card = ModelCard.from_metadata(self._session.get_modelmeta().custom_metadata_map)
            self.stream = self.card.front_end.stream
            if not (allowed := list(filter(is_allowed, self.card.resolutions))):
                raise MixresError("the model was not validated on any resolution that this device's ceiling allows")
            self.resolution = allowed[0]
            self.classify([Window(Origin(0, 0, 1), np.zeros((len(self.stream.channels), *self.stream.shape)))])
        except MixresError:
            raise
        except Exception as error:  # onnxruntime's exceptions share no base class
            raise MixresError(f"onnxruntime cannot run the model: {' '.join(str(error).split())[:300]}") from None

    def classify(self, windows: Sequence[Window]) -> list[tuple[str, float]]:
        """Each window's label and the model's confidence in it."""
        inputs = np.stack([self.card.front_end.at(self.resolution, window.samples) for window in windows])
        logits = self._session.run(None, {self._session.get_inputs()[0].name: inputs})[0]
        if logits.shape != (len(windows), len(self.card.labels)) or not np.isfinite(logits).all():
            raise MixresError("the model does not give one finite score for each of its labels")
        confidences = 1 / np.exp(logits - logits.max(axis=1, keepdims=True)).sum(axis=1)
        return [(self.card.labels[best], float(p)) for best, p in zip(logits.argmax(axis=1), confidences, strict=True)]
