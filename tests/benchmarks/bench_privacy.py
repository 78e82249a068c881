"""How well spoken digits and their speakers can be told from what a private device sends.

Run: .venv/bin/python tests/benchmarks/bench_privacy.py FOLDER_OF_FSDD_RECORDINGS
"""

import sys
import tempfile

import numpy as np
import torch
from torch import nn

from mixres_ingest import Fleet, import_recordings
from mixres_shared.command_line import print_table

RESOLUTIONS = ("bands:32x32@dct2.4", "bands:16x1", "bands:16x1@step0.1")
"""What a device sends by default, what a private one does, and the most that a private one may."""


def accuracy(inputs, names, is_test):
    """Of a listener who holds labelled summaries and trains a network on them, free of any augmentation."""
    torch.manual_seed(0)
    classes, targets = np.unique(names, return_inverse=True)
    inputs = torch.tensor((inputs - inputs[~is_test].mean(0)) / inputs[~is_test].std(0), dtype=torch.float32)
    known, known_targets = inputs[~is_test], torch.tensor(targets[~is_test])
    hidden = [nn.Linear(inputs.shape[1], 256), nn.ReLU(), nn.Dropout(0.3), nn.Linear(256, 256), nn.ReLU()]
    network = nn.Sequential(*hidden, nn.Dropout(0.3), nn.Linear(256, len(classes)))
    optimiser = torch.optim.AdamW(network.parameters(), 2e-3, weight_decay=0.05)
    for _ in range(1500):
        rows = torch.randint(len(known), (128,))
        optimiser.zero_grad()
        nn.functional.cross_entropy(network(known[rows]), known_targets[rows]).backward()
        optimiser.step()
    return (network.eval()(inputs[is_test]).argmax(1).numpy() == targets[is_test]).mean()


def measure(data, resolution):
    with tempfile.TemporaryDirectory() as folder:
        import_recordings(Fleet(folder), data, pattern="{label}_{subject}_{take}.wav", resolution=resolution)
        dataset = Fleet(folder).dataset()
        windows, values = zip(*((dataset.windows[at], each.ravel()) for at, each in dataset.values()), strict=True)
    levels = np.max(values, axis=1, keepdims=True)
    inputs = np.hstack([values - levels, levels])
    digits, speakers = np.array([(each.label, each.subject) for each in windows]).T
    is_test = np.array([int(each.fields["take"]) < 5 for each in windows])
    unheard = np.mean([accuracy(inputs, digits, speakers == speaker) for speaker in np.unique(speakers)])
    return accuracy(inputs, digits, is_test), unheard, accuracy(inputs, speakers, is_test)


if __name__ == "__main__":
    print_table(
        ("resolution", "digit, known speaker", "digit, new speaker", "speaker"),
        [(each, *(f"{score:.0%}" for score in measure(sys.argv[1], each))) for each in RESOLUTIONS],
    )
