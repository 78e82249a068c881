"""One ONNX file for every size, checked against torch before anyone can deploy it."""

import logging
import warnings
from collections.abc import Iterable

import numpy as np
import onnx
import torch
from torch import Tensor, nn

from mixres_shared.errors import MixresError
from mixres_shared.model import open_session
from mixres_shared.wire.model_card import ModelCard
from mixres_trainer.models.grid import resize

OPSET = 18
IR_VERSION = 10
TOLERANCE = 1e-3
_AXES = {"waveform": {1: ["samples"], 2: ["height", "width"]}, "spectrum": {2: ["bands", "frames"]}}


def export(model: nn.Module, card: ModelCard, example: Tensor) -> tuple[bytes, float]:
    """The file's content, and its largest error against torch. `example` is a few real inputs."""
    grid = card.front_end.shape
    names = ["batch", None, *_AXES[card.front_end.view][len(grid)]]
    free = {axis: torch.export.Dim(name) for axis, name in enumerate(names) if name}
    # torch takes an axis of size 1 for a constant, and may drop a resize between equal sizes.
    traced = resize(example[[0, 0, 0]], tuple(size + 3 + axis for axis, size in enumerate(grid)))
    for name in ("torch.onnx", "torch.export", "onnxscript", "onnx_ir"):
        logging.getLogger(name).setLevel(logging.ERROR)
    with warnings.catch_warnings(action="ignore"):
        program = torch.onnx.export(
            model.eval(),
            (traced,),
            input_names=["window"],
            output_names=["logits"],
            dynamic_shapes=(free,),
            opset_version=OPSET,
            dynamo=True,
            verbose=False,
        )
    assert program is not None
    proto = program.model_proto
    proto.ir_version = IR_VERSION
    _strip_traces(proto.graph)
    onnx.helper.set_model_props(proto, card.to_metadata())
    content: bytes = proto.SerializeToString()

    sizes = {grid, *(each.shape(card.front_end.stream) for each in card.resolutions)}
    sizes = {size for size in sizes if len(size) == len(grid)}
    sizes |= {
        tuple(max(1, size // divisor + extra) for size in grid)
        for divisor, extra in ((2, 0), (3, 1), (1, 5), (10**9, 0))
    }
    return content, largest_error(
        model, content, (resize(example[: 1 + n % 4], size) for n, size in enumerate(sorted(sizes)))
    )


@torch.no_grad()
def largest_error(model: nn.Module, content: bytes, batches: Iterable[Tensor]) -> float:
    """Raises MixresError rather than let a wrong model be written."""
    session, worst = open_session(content), 0.0
    for batch in batches:
        try:
            error = float(np.abs(session.run(None, {"window": batch.numpy()})[0] - model(batch).numpy()).max())
        except Exception as failure:  # onnxruntime's exceptions share no base class
            raise MixresError(
                f"The exported model fails at size {list(batch.shape)}, so it was not written."
            ) from failure
        if not error <= TOLERANCE:
            raise MixresError(
                f"The exported model is off by {error:.2g} at size {list(batch.shape)}, so it was not written."
            )
        worst = max(worst, error)
    return worst


def _strip_traces(graph: onnx.GraphProto) -> None:
    """The exporter notes each node's Python stack, which would ship this machine's paths to every device."""
    for item in (graph, *graph.node, *graph.input, *graph.output, *graph.value_info, *graph.initializer):
        del item.metadata_props[:]
