"""Quantising a graph to 8 bits, and measuring whether that is worth it."""

import logging
import os
import tempfile
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace
from typing import Self

import numpy as np
import onnx
from torch import Tensor

from mixres_trainer.data.examples import Examples
from mixres_trainer.evaluation.evaluator import Stopwatch, Test, predictor
from mixres_trainer.onnx_export.graph import choices

_MOST_POINTS_LOST = 1.0
_CLEARLY = 1.1
"""A smaller ratio of times or sizes is noise, or not worth a loss."""


@dataclass(frozen=True)
class Int8Trial:
    kept: bool
    faster: bool
    smaller: bool
    speedup: float
    """On this machine, for one window at the finest validated resolution."""
    size_ratio: float
    points_lost: float
    """Of test accuracy, at the validated resolution that loses most."""

    @classmethod
    def judge(cls, speedup: float, size_ratio: float, points_lost: float) -> Self:
        faster, smaller = speedup >= _CLEARLY, size_ratio >= _CLEARLY
        kept = (faster or smaller) and points_lost < _MOST_POINTS_LOST
        return cls(kept, faster, smaller, speedup, size_ratio, points_lost)

    def __str__(self) -> str:
        gains = " and ".join(name for name in ("faster", "smaller") if getattr(self, name))
        verdict = f"kept, as it is {gains}" if self.kept else "not kept, as it is neither faster nor smaller"
        if gains and not self.kept:
            verdict = "not kept, as it loses a point of accuracy or more"
        return (
            f"int8 was {verdict}: {self.speedup:.2f} times the speed, {1 / self.size_ratio:.0%} of the size, "
            f"and {-self.points_lost or 0:+.2f} points of accuracy."
        )


def quantise(traced: onnx.ModelProto, batches: Iterable[Tensor]) -> onnx.ModelProto:
    """Takes the graph before it has branches, as onnxruntime would leave what is inside them alone."""
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    from onnxruntime import quantization

    # An ARRN's products are its resampling, whose differences must cancel exactly.
    kinds = ["Conv", "Gemm"] if choices(traced) else ["Conv", "Gemm", "MatMul", "Relu", "MaxPool"]
    feeds = ({"window": batch.numpy()} for batch in batches)
    level = logging.root.manager.disable
    logging.disable(logging.WARNING)  # it advises on the root logger
    try:
        with tempfile.TemporaryDirectory() as scratch:
            before, after = Path(scratch, "float.onnx"), Path(scratch, "int8.onnx")
            onnx.save(traced, before)
            quantization.quantize_static(
                before,
                after,
                SimpleNamespace(get_next=lambda: next(feeds, None)),
                op_types_to_quantize=kinds,
                per_channel=True,
                activation_type=quantization.QuantType.QUInt8,
            )
            return onnx.load(after)
    finally:
        logging.disable(level)


def compare(plain: bytes, small: bytes, test: Test, groups: Sequence[Examples]) -> Int8Trial:
    predictors = predictor(plain), predictor(small)
    accuracies = [[test.score(group, predict).accuracy for predict in predictors] for group in groups]
    lost = round(100 * max(before - after for before, after in accuracies), 6)
    window, watches = groups[0].take(np.zeros(1, np.int64)), (Stopwatch(plain), Stopwatch(small))
    times = np.min([[watch.milliseconds(window) for watch in watches] for _ in range(5)], axis=0)
    return Int8Trial.judge(float(times[0] / times[1]), len(plain) / len(small), lost)
