"""Running a model file with onnxruntime."""

import os
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mixres_shared.errors import MixresError
from mixres_shared.outside_files import check_self_contained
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
