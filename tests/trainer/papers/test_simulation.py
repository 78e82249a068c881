import json
from xml.etree import ElementTree

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn
from typer.testing import CliRunner

from mixres_trainer import MixresError
from mixres_trainer.cli import app
from mixres_trainer.papers.simulation import Images, Networks
from mixres_trainer.papers.toy import discriminant


@pytest.fixture(scope="module")
def pictures(tmp_path_factory):
    """Blurred noise, which is brighter in the second class. A third class and a hundred-and-first image are spare."""
    folder, chance = tmp_path_factory.mktemp("pictures"), np.random.default_rng(0)
    for level, label in enumerate(["dark", "light", "spare"]):
        (folder / label).mkdir()
        for number in range(101):
            small = Image.fromarray((chance.integers(0, 200, (4, 4, 3)) + 25 * level).astype(np.uint8))
            small.resize((16, 16)).save(folder / label / f"{number:03}.png")
    return folder


def experiment(*words):
    found = json.loads(
        CliRunner().invoke(app, ["experiment", *map(str, words), "--json"], catch_exceptions=False).stdout
    )
    assert ElementTree.parse(found["plot"]).getroot().tag.endswith("svg")
    return found


def test_networks_side_by_side_learn_as_each_would_alone():
    torch.manual_seed(0)
    networks, points, targets = Networks(3, [4, 5, 1]), torch.randn(20, 4), torch.arange(20.0) % 2
    alone = nn.Sequential(nn.Linear(4, 5), nn.ReLU(), nn.Linear(5, 1))
    for layer, weight, bias in zip(alone[::2], networks.weights, networks.biases, strict=True):
        layer.load_state_dict({"weight": weight[1], "bias": bias[1, :, 0]})
    optimiser = torch.optim.Adam([*networks.parameters(), *alone.parameters()], 0.05)
    for _ in range(10):
        optimiser.zero_grad()
        together = networks(points.expand(3, -1, -1), targets).mean(1)
        single = nn.functional.binary_cross_entropy_with_logits(alone(points)[:, 0], targets)
        (together.sum() + single).backward()
        optimiser.step()
    assert together[1].item() == pytest.approx(single.item(), rel=1e-4)
    assert together[0].item() != pytest.approx(single.item(), rel=1e-4)


def test_each_level_removed_leaves_a_larger_residual(pictures):
    images = Images.read(pictures, "{label}/{id}.png", None)
    points = images.projected(10)
    assert (images.labels, points.shape) == (["dark", "light"], (4, 200, 10))
    assert (np.diff(np.linalg.norm(points - points[0], axis=(1, 2))) > 0).all()


def test_the_bounds_close_on_one_with_no_level_removed_and_a_stopped_run_goes_on(pictures, tmp_path):
    words = ["bounds", "--data", pictures, "--models", 100, "--steps", 20, "--seeds", 2, "--out", tmp_path]
    first = experiment(*words)
    none, *others = first["levels"]
    assert none["ratio"] == none["ratio_lower"] == none["ratio_upper"] == {"mean": 1, "margin": 0}
    widths = [each["ratio_upper"]["mean"] - each["ratio_lower"]["mean"] for each in others]
    assert 0 < widths[0] < widths[1] < widths[2]
    assert others[0]["shares"]["variance_ratio_in_bounds"]["mean"] > 0.9

    kept, lost = (tmp_path / "cells").iterdir()
    written = kept.stat().st_mtime_ns
    lost.write_text("{")
    assert experiment(*words) == first
    assert kept.stat().st_mtime_ns == written
    assert experiment(*words, "--steps", 21)["levels"] != first["levels"]


def test_the_sweep_covers_depths_and_input_sizes(pictures, tmp_path):
    found = experiment("tightness", "--data", pictures, "--models", 20, "--steps", 2, "--seeds", 1, "--out", tmp_path)
    cases = {(each["hidden_layers"], each["dimensions"]): each["levels"][3] for each in found["cases"]}
    assert {(2, 2), (3, 10), (4, 100)} <= cases.keys()
    assert len({each["low_variance"]["mean"] for each in cases.values()}) == len(cases)


def test_in_the_toy_example_points_of_high_resolution_move_the_line_more(pictures, tmp_path):
    found = experiment("toy", "--data", pictures, "--out", tmp_path)
    assert found["changes"]["ratio"]["mean"] - found["changes"]["ratio"]["margin"] > 1
    assert found["spreads"][0]["variance"] < found["spreads"][-1]["variance"]
    corners = np.array([[0, 1], [0, -1], [2, 0], [-2, 0]])
    line = discriminant(np.r_[corners, corners + np.array([4, 0])], np.arange(8) // 4)
    assert line == pytest.approx([1.5, 0, -3])


def test_too_few_images_and_a_folder_in_use_are_refused(pictures, tmp_path):
    with pytest.raises(MixresError, match="100 images of each"):
        experiment("toy", "--data", pictures / "dark", "--pattern", "{id}.png", "--out", tmp_path)
    with pytest.raises(MixresError, match="other than an experiment"):
        experiment("bounds", "--data", pictures, "--out", pictures)
