"""Making a classifier: new, from a run, or from a run's weights for other labels and resolutions."""

import copy
from collections.abc import Sequence

import torch
from torch import nn

from mixres_shared.errors import MixresError
from mixres_shared.signal.front_end import FrontEnd
from mixres_shared.signal.resolution import Resolution
from mixres_trainer.models.base import Size
from mixres_trainer.models.classifier import Classifier
from mixres_trainer.models.statistics import running_statistics
from mixres_trainer.runs.run import WEIGHTS, Run, trained_resolutions
from mixres_trainer.training.checkpoint import restore, unpack
from mixres_trainer.training.recipe import Recipe, load_recipe

MAX_PARAMETERS = 500_000_000


def new_classifier(
    front_end: FrontEnd, recipe: Recipe, resolutions: Sequence[Resolution], classes: int, network: nn.Module | None
) -> Classifier:
    """Around a copy of a user's own `network`, if the recipe names no model."""

    def build(channels: int, size: Size) -> nn.Module:
        if recipe.model is None:
            return _checked(copy.deepcopy(network), channels, size, classes)
        with torch.device("meta"):
            count = sum(each.numel() for each in recipe.model.build(channels, size, classes).parameters())
        if count > MAX_PARAMETERS:
            raise MixresError(f"The recipe's model has {count:,} weights, and the limit is {MAX_PARAMETERS:,}.")
        return recipe.model.build(channels, size, classes)

    sizes = dict.fromkeys(front_end.size(each) for each in resolutions)
    return Classifier(front_end, build, list(sizes) if recipe.feed == "own" else ())


def recipe_of(run: Run) -> Recipe:
    return load_recipe(None, earlier=run.config["recipe"])


def load_classifier(run: Run, network: nn.Module | None = None) -> Classifier:
    recipe = recipe_of(run)
    if recipe.model is None and network is None:
        raise MixresError(f"{run.folder} holds weights of your own {run.config['model']}. Pass one as `network`.")
    with torch.random.fork_rng(devices=[]):
        classifier = new_classifier(run.front_end, recipe, trained_resolutions(run), len(run.labels), network)
    restore(classifier, unpack(run.folder / WEIGHTS), run.folder / WEIGHTS)
    return classifier.eval()


@torch.no_grad()
def inherit(classifier: Classifier, labels: Sequence[str], run: Run, network: nn.Module | None) -> None:
    """Start from a run's weights. The last layer keeps what it knew of the labels that both have."""
    if network is not None and list(labels) != run.labels:
        raise MixresError(f"Your own network can only go on with the labels of {run.folder}: {', '.join(run.labels)}.")
    earlier = load_classifier(run, network)
    weights, own = earlier.network.state_dict(), classifier.network.state_dict()
    if list(labels) != run.labels:
        shared = [label for label in labels if label in run.labels]
        for name in [name for name in own if name.startswith("head.")][-2:]:
            if name in weights and weights[name].shape[1:] == own[name].shape[1:]:
                own[name][list(map(labels.index, shared))] = weights[name][list(map(run.labels.index, shared))]
                weights[name] = own[name]

    def statistics_at(size: Size) -> dict[str, torch.Tensor]:
        return (
            earlier.statistics(torch.empty(0, 0, *size)) if earlier.statistics else running_statistics(earlier.network)
        )

    restore(classifier.network, weights | statistics_at(classifier.grid), run.folder / WEIGHTS)
    classifier.input.load_state_dict(earlier.input.state_dict())
    if classifier.statistics:
        for row, size in zip(classifier.statistics.values, classifier.statistics.sizes, strict=True):
            row.copy_(torch.cat(list(statistics_at(size).values())))


@torch.no_grad()
def _checked(network: nn.Module | None, channels: int, size: Size, classes: int) -> nn.Module:
    assert network is not None
    inputs = torch.zeros(2, channels, *size)
    try:
        shape = list(network.cpu().eval()(inputs).shape)
    except (RuntimeError, ValueError, IndexError) as error:
        raise MixresError(f"The network fails on a batch of shape {list(inputs.shape)}: {error}") from error
    if shape != [2, classes]:
        raise MixresError(f"The network gives {shape} for two windows, not [2, {classes}]: a logit for each label.")
    return network
