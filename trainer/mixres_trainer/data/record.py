"""A run's record of its split, by which its windows are found in the data again."""

import numpy as np

from mixres_shared.errors import MixresError
from mixres_trainer.data.archives import pack, unpack
from mixres_trainer.data.split import Split
from mixres_trainer.data.windows import Integers, Mask, Windows
from mixres_trainer.runs.run import SPLIT, Run


def pack_split(windows: Windows, train: Mask, test: Mask, start_from: Run | None) -> bytes:
    """A fine-tuned model has also seen all that its start had."""
    trained = np.union1d(windows.keys[train], recorded_keys(start_from)[0]) if start_from else windows.keys[train]
    return pack({"train": trained, "test": windows.keys[test]})


def recorded_split(run: Run, windows: Windows) -> Split:
    if not windows.stream.matches(own := run.front_end.stream):
        raise MixresError(f"{run.folder} is for '{own.name}' ({own}), not '{windows.stream.name}' ({windows.stream}).")
    train, test = (np.isin(windows.keys, keys) for keys in recorded_keys(run))
    return Split(train, test & (windows.label.codes >= 0), run.test_split)


def recorded_keys(run: Run) -> tuple[Integers, Integers]:
    """Of its training windows, and of its test windows."""
    keys = unpack(run.folder / SPLIT)
    if keys.keys() != {"train", "test"}:
        raise MixresError(f"{run.folder / SPLIT} is damaged. Restore it, or fit again.")
    return keys["train"], keys["test"]
