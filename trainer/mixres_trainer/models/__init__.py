"""The models. A new one is one module, and one entry in MODELS."""

from collections.abc import Callable

from torch import Tensor, nn

from mixres_shared.errors import MixresError
from mixres_shared.signal.front_end import FrontEnd
from mixres_trainer.models.cnn import CNN
from mixres_trainer.models.inputs import input_layer

MODELS: dict[str, Callable[[int, tuple[int, ...], int], nn.Module]] = {"cnn": CNN}
"""Each takes the number of channels, the grid and the number of classes."""


def check_model(name: str) -> None:
    if name not in MODELS:
        raise MixresError(f"There is no model {name!r}. Choose from: {', '.join(MODELS)}.")


class Classifier(nn.Module):
    """From a view of a window, at any resolution, to logits."""

    def __init__(self, name: str, front_end: FrontEnd, classes: int) -> None:
        super().__init__()
        self.input = input_layer(front_end)
        self.network = MODELS[name](self.input.channels, self.input.output_grid, classes)

    def forward(self, window: Tensor) -> Tensor:
        logits: Tensor = self.network(self.input(window))
        return logits
