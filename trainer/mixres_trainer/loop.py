"""The training loop, and measuring what came of it."""

from collections.abc import Iterable

import torch
from torch import nn

from mixres_shared.errors import MixresError
from mixres_shared.progress import progress_bar
from mixres_shared.signal.front_end import FrontEnd
from mixres_trainer.augment import Augmenter
from mixres_trainer.examples import Examples, Side
from mixres_trainer.models import Classifier
from mixres_trainer.sampling import batches

BATCH_SIZE = 64
_LEARNING_RATE = 3e-3
_WEIGHT_DECAY = 0.05
_LABEL_SMOOTHING = 0.1
_CALIBRATION_BATCHES = 8


def train(model: Classifier, side: Side, front_end: FrontEnd, *, steps: int, seed: int) -> None:
    chance = torch.Generator().manual_seed(seed)
    source = batches(side, front_end.shape, BATCH_SIZE, chance)
    augment = Augmenter(front_end, chance)
    model.input.calibrate(torch.cat([next(source)[0] for _ in range(_CALIBRATION_BATCHES)]))
    optimiser = torch.optim.AdamW(model.parameters(), _LEARNING_RATE, weight_decay=_WEIGHT_DECAY, fused=True)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimiser, lambda step: _rate_factor(step, steps))
    model.train()
    with progress_bar("Training", steps) as update:
        smoothed = None
        for step in range(1, steps + 1):
            inputs, targets = next(source)
            loss = nn.functional.cross_entropy(model(augment(inputs)), targets, label_smoothing=_LABEL_SMOOTHING)
            if not loss.isfinite():
                raise MixresError(f"The loss diverged at step {step}. Look for extreme values in the recordings.")
            optimiser.zero_grad()
            loss.backward()
            optimiser.step()
            schedule.step()
            smoothed = loss.item() if smoothed is None else 0.95 * smoothed + 0.05 * loss.item()
            update(step, f"loss {smoothed:.3f}")
    model.eval()


def _rate_factor(step: int, steps: int) -> float:
    """Up over the first tenth of the steps, then down to zero."""
    return min((step + 1) / max(1, steps // 10), (steps - step) / (0.9 * steps), 1.0)


@torch.no_grad()
def accuracy(model: nn.Module, groups: Iterable[Examples]) -> float:
    right = total = 0
    for examples in groups:
        guesses = torch.cat([model(inputs).argmax(1) for inputs in examples.inputs.split(256)])
        right += int((guesses == examples.targets).sum())
        total += len(examples)
    return right / total
