"""What a listener learns of spoken digits from a private device, and how much other sound that device still sends.

Every clip goes through the real agent, a broker and ingest, and the figures are taken from the store.
"""

import json
import tempfile
from pathlib import Path

import numpy as np
import soundfile
import torch
from torch import nn

import mixres_device
from making import write_config
from mixres_device.capture.speech import THRESHOLD, speech_probabilities
from mixres_ingest import Fleet
from mixres_shared.terminal import print_table
from recorded import unpack
from running import serving

DIGITS, SOUNDS = "{label}_{subject}_{take}.wav", "{label}/{fold}-{id}.flac"
FINEST = "bands:16x1@step0.1"
"""The most that a policy can ask of a private device, but for a still finer step."""
TEST_TAKES, TEST_FOLD = range(5), "5"
LEAST_KEPT = 0.8
"""The threshold is the lowest that keeps this share of the clips in each of the other folds."""


def sent(data, pattern, *, private=False, **keys):
    """Each window that an agent sends of some recordings, with its values; and the recordings that it withheld from."""
    with tempfile.TemporaryDirectory() as folder, serving(fleet := Fleet(Path(folder, "fleet"))) as broker:
        stream = {"source": {"type": "recordings", "path": data, "pattern": pattern}} | keys
        mixres_device.run(write_config(Path(folder), {"audio": stream}, broker=broker, private=private))
        dataset = fleet.dataset() if fleet.status()["windows"] else None
        windows = [(dataset.windows[at], values.ravel()) for at, values in dataset.values()] if dataset else []
        windows.sort(key=lambda pair: (pair[0].recording, pair[0].start))  # the store's order varies between runs
        return windows, set(fleet.predictions()["recording"].to_pylist())


def listener(windows, field):
    """Train a network on labelled summaries. Returns a function that says whether it gets some other windows right."""

    def features(windows):
        values = np.stack([values for _, values in windows])
        levels = values.max(axis=1, keepdims=True)
        return np.hstack([values - levels, levels])

    torch.manual_seed(0)
    classes, targets = np.unique([getattr(window, field) for window, _ in windows], return_inverse=True)
    known = features(windows)
    mean, deviation = known.mean(0), known.std(0)
    inputs, targets = torch.tensor((known - mean) / deviation, dtype=torch.float32), torch.tensor(targets)
    hidden = [nn.Linear(inputs.shape[1], 256), nn.ReLU(), nn.Dropout(0.3), nn.Linear(256, 256), nn.ReLU()]
    network = nn.Sequential(*hidden, nn.Dropout(0.3), nn.Linear(256, len(classes)))
    optimiser = torch.optim.AdamW(network.parameters(), 2e-3, weight_decay=0.05)
    for _ in range(1500):
        rows = torch.randint(len(inputs), (128,))
        optimiser.zero_grad()
        nn.functional.cross_entropy(network(inputs[rows]), targets[rows]).backward()
        optimiser.step()

    def is_right(heard):
        logits = network.eval()(torch.tensor((features(heard) - mean) / deviation, dtype=torch.float32))
        return classes[logits.argmax(1).numpy()] == [getattr(window, field) for window, _ in heard]

    return is_right


def is_test(window):
    return int(window.fields["take"]) in TEST_TAKES


def overheard(known, heard):
    """The test clips that were sent, and the listener's accuracy for digits and for speakers over all test clips.

    The listener has the summaries of every other take in `known`. A clip counts as right if any of its windows is,
    and one of which nothing was sent counts as a guess.
    """
    clips = len({window.recording for window, _ in known if is_test(window)})
    heard = [pair for pair in heard if is_test(pair[0])]
    recordings, accuracies = np.array([window.recording for window, _ in heard]), []
    for field in ("label", "subject"):
        training = [pair for pair in known if not is_test(pair[0])]
        right = len(set(recordings[listener(training, field)(heard)])) if heard else 0
        guessed = (clips - len(set(recordings))) / len({getattr(window, field) for window, _ in known})
        accuracies.append((right + guessed) / clips)
    return f"{len(set(recordings))} of {clips}", *accuracies


def peaks(paths):
    """Each clip's highest probability of speech."""
    clips = map(soundfile.read, paths)
    return np.array([speech_probabilities(np.empty((1, 0)), clip[None], rate).max() for clip, rate in clips])


def show_choice_of_threshold(digits, sounds):
    """On the takes and folds that are not tested."""
    spoken = peaks(path for path in digits.glob("*.wav") if int(path.stem.split("_")[2]) not in TEST_TAKES)
    folds = [peaks(sounds.glob(f"*/{fold}-*.flac")) for fold in "12345" if fold != TEST_FOLD]
    kept = {each: [(fold < each).mean() for fold in folds] for each in (0.5, 0.6, 0.7, 0.75, 0.8, 0.85, 0.9)}
    lowest = next((each for each, shares in kept.items() if min(shares) >= LEAST_KEPT), None)
    print_table(
        ("threshold", f"of {len(spoken):,} digits, missed", "other sounds kept", "in the worst fold"),
        [
            (str(each), *(f"{share:.1%}" for share in ((spoken < each).mean(), np.mean(shares), min(shares))))
            for each, shares in kept.items()
        ],
        title=f"The lowest that keeps {LEAST_KEPT:.0%} of each fold is {lowest}. The device uses {THRESHOLD}.",
    )


def main():
    digits, sounds = unpack("fsdd"), unpack("sounds")
    show_choice_of_threshold(digits, sounds)

    usual, coarse = sent(digits, DIGITS)[0], sent(digits, DIGITS, resolution=FINEST)[0]
    rows = {
        "a usual device": overheard(usual, usual),
        f"{FINEST} with no detector": overheard(coarse, coarse),
        f"a private device at {FINEST}": overheard(coarse, sent(digits, DIGITS, private=True, resolution=FINEST)[0]),
    }
    print_table(
        ("the listener hears", "test clips sent", "digit", "speaker"),
        [(name, count, f"{digit:.1%}", f"{speaker:.1%}") for name, (count, digit, speaker) in rows.items()],
    )

    windows, withheld = sent(sounds, SOUNDS, private=True)
    kept = {}
    for name, folds in (("test fold", TEST_FOLD), ("all folds", "[1-5]")):
        own = [window for window, _ in windows if name == "all folds" or window.fields["fold"] == TEST_FOLD]
        paths = list(sounds.glob(f"*/{folds}-*.flac"))
        seconds = sum(soundfile.info(path).duration for path in paths)
        kept[name] = (len(paths), len({window.recording for window in own} - withheld) / len(paths), len(own) / seconds)
    print_table(
        ("other sounds", "clips", "sent whole", "seconds sent"),
        [(name, count, f"{whole:.1%}", f"{part:.1%}") for name, (count, whole, part) in kept.items()],
    )
    _, digit, speaker = rows[f"a private device at {FINEST}"]
    figures = {
        "private_digit_accuracy": digit,
        "private_speaker_accuracy": speaker,
        "private_sounds_kept": kept["test fold"][1],
        "private_sounds_kept_all_folds": kept["all folds"][1],
    }
    print(json.dumps({name: round(value, 4) for name, value in figures.items()}))


if __name__ == "__main__":
    main()
