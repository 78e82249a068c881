"""Tracing a model into an ONNX graph, and checking the file against torch before anyone can deploy it."""

import logging
import warnings
from collections.abc import Sequence

import numpy as np
import onnx
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from mixres_shared.errors import MixresError
from mixres_shared.model import open_session
from mixres_shared.wire.model_card import ModelCard
from mixres_trainer.models.classifier import Classifier
from mixres_trainer.onnx_export.branches import choices, make_branches

OPSET = 18
IR_VERSION = 10
TOLERANCE = 1e-4
_AXES = {"waveform": {1: ["samples"], 2: ["height", "width"]}, "spectrum": {2: ["bands", "frames"]}}
_UNWRITTEN = "It was not written."
_LEAST_TRACED = 131
"""torch takes an axis of size 1 for a constant. This is still over 2 after six halvings."""


def trace(model: nn.Module, card: ModelCard) -> onnx.ModelProto:
    """A graph that does all of its work at every size. `finish` makes it skip."""
    grid = card.front_end.shape
    names = ["batch", None, *_AXES[card.front_end.view][len(grid)]]
    size = [max(2 * length + 3, _LEAST_TRACED) + 2 * axis for axis, length in enumerate(grid)]
    for name in ("torch.onnx", "torch.export", "onnxscript", "onnx_ir"):
        logging.getLogger(name).setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):
            program = torch.onnx.export(
                model.eval(),
                (torch.zeros(3, len(card.front_end.stream.channels), *size),),
                input_names=["window"],
                output_names=["logits"],
                dynamic_shapes=({axis: name for axis, name in enumerate(names) if name},),
                opset_version=OPSET,
                dynamo=True,
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        cause = str(error.__cause__ or error).strip().partition("\n")[0][:300]
        raise MixresError(f"torch cannot export this model to ONNX: {cause}") from error
    assert program is not None
    proto = program.model_proto
    graph = proto.graph
    # The exporter notes each node's Python stack, which would ship this machine's paths to every device.
    for item in (graph, *graph.node, *graph.input, *graph.output, *graph.value_info, *graph.initializer):
        del item.metadata_props[:]
    return proto


def finish(traced: onnx.ModelProto, card: ModelCard, quantised: onnx.ModelProto | None = None) -> bytes:
    proto = make_branches(quantised or traced, choices(traced))
    proto.ir_version = IR_VERSION
    onnx.helper.set_model_props(proto, card.to_metadata())
    content: bytes = proto.SerializeToString()
    return content


def trial_batches(model: Classifier, card: ModelCard) -> list[Tensor]:
    """Noise at each validated size, and at odd, tiny and oversized ones."""
    grid, chance = card.front_end.shape, torch.Generator().manual_seed(0)
    known = {grid, *(card.front_end.size(each) for each in card.resolutions)}
    known |= {
        tuple(max(1, length // divisor + extra + axis * lean) for axis, length in enumerate(grid))
        for divisor, extra, lean in ((1, 5, 2), (2, 0, 0), (2, 1, 0), (3, 1, -1), (4, 0, 0), (6, 0, 0), (8, 0, 0))
    }
    known |= {(length,) * len(grid) for length in (1, 2, 3)}
    shapes = [(1 + number % 4, len(card.front_end.stream.channels), *size) for number, size in enumerate(sorted(known))]
    return [model.input.plausible(torch.randn(shape, generator=chance)) for shape in shapes]


@torch.no_grad()
def largest_error(model: nn.Module, content: bytes, batches: Sequence[Tensor]) -> float:
    """In logits. Raises MixresError rather than let a wrong model be written."""
    worst = 0.0
    for batch, logits in zip(batches, check_runs(content, batches), strict=True):
        expected = model(batch).numpy()
        error = float(np.abs(logits - expected).max()) if logits.shape == expected.shape else np.inf
        if not error <= TOLERANCE * max(1, np.abs(expected).max()):
            raise MixresError(f"The exported model is off by {error:.2g} at size {list(batch.shape[2:])}. {_UNWRITTEN}")
        worst = max(worst, error)
    return worst


def check_runs(content: bytes, batches: Sequence[Tensor]) -> list[NDArray[np.float32]]:
    answers, doing = [], "to load"
    try:
        session = open_session(content)
        for batch in batches:
            doing = f"at size {list(batch.shape[2:])}"
            answers.append(session.run(None, {"window": batch.numpy()})[0])
    except Exception as failure:  # onnxruntime's exceptions share no base class
        cause = " ".join(str(failure).split())[:200]
        raise MixresError(f"The exported model fails {doing} ({cause}). {_UNWRITTEN}") from failure
    return answers
