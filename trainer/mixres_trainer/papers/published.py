"""Readers for the papers' data sets, in the layouts in which their publishers distribute them."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from mixres_shared.errors import MixresError
from mixres_shared.recordings import open_recording
from mixres_shared.recordings.collection import Entry, find_recordings

AUDIOMNIST_TEST = {5, 13, 18, 22, 26, 32, 33, 42, 45, 51, 52, 60}
"""The test speakers of AudioMNIST's first split for digits."""
AUDIOMNIST_VALIDATION = {4, 11, 12, 15, 21, 27, 31, 41, 44, 47, 50, 59}
"""These speakers validate in AudioMNIST's first split for digits, and are left out. The other 36 train."""
_TINY_SHAPE = (3, 64, 64)


class Picture(NamedTuple):
    """A labelled image that has not been read yet."""

    label: str
    read: Callable[[], NDArray[np.uint8]]
    """Returns the pixels, with shape [3, height, width]."""


@dataclass(frozen=True)
class Published:
    """A data set's training and test items, which are images or the files of recordings."""

    name: str
    train: Sequence[Picture] | Sequence[Entry]
    test: Sequence[Picture] | Sequence[Entry]


def find_published(root: Path) -> Published | None:
    """Return the data set in `root`, or in the folder that its archive unpacked there, or None if there is none."""
    found = [
        (name, read, folder)
        for name, archive, marks, read in _LAYOUTS
        for folder in (root, root / archive)
        if folder.is_dir() and any(next(folder.glob(mark), None) for mark in marks.split())
    ]
    if len(found) > 1:
        raise MixresError(f"{root} holds several data sets. Name one, as in --data {found[0][2]}.")
    try:
        return next((Published(name, *read(folder)) for name, read, folder in found), None)
    except OSError as error:
        raise MixresError(f"Cannot read {error.filename}: {error.strerror}. Unpack the whole archive.") from None


def _cifar10(folder: Path) -> tuple[list[Picture], list[Picture]]:
    train = [each for number in range(1, 6) for each in _cifar(folder / f"data_batch_{number}.bin", 1, 10)]
    return train, list(_cifar(folder / "test_batch.bin", 1, 10))


def _cifar100(folder: Path) -> tuple[list[Picture], list[Picture]]:
    return list(_cifar(folder / "train.bin", 2, 100)), list(_cifar(folder / "test.bin", 2, 100))


def _cifar(path: Path, label_bytes: int, classes: int) -> Iterator[Picture]:
    """Return the images of one binary file. A CIFAR-100 record has two labels, of which the second is the fine one."""
    records = _records(path, label_bytes + 3 * 32 * 32)
    labels = _labels(path, records[:, label_bytes - 1], range(classes))
    return map(Picture, labels, (each.copy for each in records[:, label_bytes:].reshape(-1, 3, 32, 32)))


def _stl10(folder: Path) -> tuple[list[Picture], list[Picture]]:
    def part(name: str) -> list[Picture]:
        pixels = _records(folder / f"{name}_X.bin", 3 * 96 * 96).reshape(-1, 3, 96, 96).swapaxes(2, 3)
        labels = _labels(path := folder / f"{name}_y.bin", _records(path, 1)[:, 0], range(1, 11))
        if len(labels) != len(pixels):
            raise MixresError(f"{path} has {len(labels):,} labels for {len(pixels):,} images. Download it again.")
        return list(map(Picture, labels, (each.copy for each in pixels)))

    return part("train"), part("test")


def _records(path: Path, size: int) -> NDArray[np.uint8]:
    """Map a file of fixed-size records into memory, as [records, size]."""
    if not (length := path.stat().st_size) or length % size:
        raise MixresError(f"{path} has {length:,} bytes, which are not whole records of {size:,}. Download it again.")
    return np.asarray(np.memmap(path, np.uint8, "r")).reshape(-1, size)


def _labels(path: Path, numbers: NDArray[np.uint8], allowed: range) -> list[str]:
    if wrong := [each for each in np.unique(numbers).tolist() if each not in allowed]:
        raise MixresError(f"{path} has the label {wrong[0]}, and they run from {allowed[0]} to {allowed[-1]}.")
    return list(map(str, numbers.tolist()))


def _tinyimagenet(folder: Path) -> tuple[list[Picture], list[Picture]]:
    """Return the training images, and the validation images as the test, since the test images have no labels."""
    entries = find_recordings(folder / "train", "{label}/images/*.JPEG")
    train, test = [Picture(each.fields["label"], partial(_colour, each.path)) for each in entries], []
    listing, labels = folder / "val" / "val_annotations.txt", {each.label for each in train}
    for number, line in enumerate(listing.read_text("utf-8-sig", "replace").splitlines(), start=1):
        if words := line.split():
            if len(words) < 2 or words[1] not in labels or Path(words[0]).name != words[0]:
                raise MixresError(f"Line {number} of {listing} is not a file's name and then a label of train/.")
            test.append(Picture(words[1], partial(_colour, folder / "val" / "images" / words[0])))
    return train, test


def _colour(path: Path) -> NDArray[np.uint8]:
    """Read a TinyImageNet file as [3, 64, 64], repeating the channel of a grey one."""
    pixels = next(open_recording(path).blocks()).samples
    if pixels.shape[1:] != _TINY_SHAPE[1:]:
        raise MixresError(f"{path} is not an image of 64×64 pixels.")
    return np.rint(255 * np.broadcast_to(pixels, _TINY_SHAPE)).astype(np.uint8)


def _audiomnist(folder: Path) -> tuple[list[Entry], list[Entry]]:
    entries = find_recordings(folder, "{subject}/{label}_{subject}_{take}.wav")
    test, others = ({f"{each:02}" for each in own} for own in (AUDIOMNIST_TEST, AUDIOMNIST_VALIDATION))
    return (
        [each for each in entries if each.fields["subject"] not in test | others],
        [each for each in entries if each.fields["subject"] in test],
    )


_Reader = Callable[[Path], tuple[Sequence[Picture], Sequence[Picture]] | tuple[Sequence[Entry], Sequence[Entry]]]
_LAYOUTS: list[tuple[str, str, str, _Reader]] = [
    ("cifar10", "cifar-10-batches-bin", "data_batch_?.bin test_batch.bin", _cifar10),
    ("cifar100", "cifar-100-binary", "train.bin test.bin", _cifar100),
    ("stl10", "stl10_binary", "train_X.bin test_X.bin", _stl10),
    ("tinyimagenet", "tiny-imagenet-200", "wnids.txt val/val_annotations.txt", _tinyimagenet),
    ("audiomnist", "data", "audioMNIST_meta.txt 01/?_01_*.wav", _audiomnist),
]
"""For each data set: its name, its archive's folder, patterns of files that identify it, and its reader."""
