"""Opening a fleet's store or arrays, and finding a run's windows in them again."""

from pathlib import Path

import numpy as np
import torch

from mixres_ingest import Fleet, Selection
from mixres_shared.errors import MixresError
from mixres_trainer.data.arrays import Arrays
from mixres_trainer.data.split import Split
from mixres_trainer.data.windows import Integers, Mask, Windows
from mixres_trainer.runs import SPLIT, Run
from mixres_trainer.training.weights import pack, unpack

Data = Fleet | Arrays


def runs_folder(data: Data) -> Path:
    if not isinstance(data, Fleet | Arrays):
        raise MixresError(f"The data must be a Fleet or Arrays, not {type(data).__name__}.")
    return data.folder / "runs" if isinstance(data, Fleet) else Path("runs")


def open_windows(data: Data, stream: str | None, version: str | None, selection: Selection | None) -> Windows:
    if isinstance(data, Fleet):
        return Windows(data.dataset(stream, version=version, selection=selection))
    return Windows(data)


def open_as_run(run: Run, data: Data, version: str | None) -> Windows:
    """The run's stream, at those resolutions that it took."""
    runs_folder(data)
    resolutions = run.config["selection"].get("resolutions", ()) if version == run.store_version else ()
    return open_windows(data, run.config["stream"] or run.stream, version, Selection(resolutions=resolutions))


def recorded_split(run: Run, windows: Windows) -> Split:
    if not windows.stream.matches(own := run.front_end.stream):
        raise MixresError(f"{run.folder} is for '{own.name}' ({own}), not '{windows.stream.name}' ({windows.stream}).")
    train, test = (np.isin(windows.keys, keys) for keys in _keys(run))
    return Split(train, test & (windows.label.codes >= 0), run.test_split)


def pack_split(windows: Windows, train: Mask, test: Mask, start_from: Run | None) -> bytes:
    """A fine-tuned model has also seen all that its start had."""
    trained = np.union1d(windows.keys[train], _keys(start_from)[0]) if start_from else windows.keys[train]
    return pack({"train": torch.from_numpy(trained), "test": torch.from_numpy(windows.keys[test])})


def _keys(run: Run) -> tuple[Integers, Integers]:
    keys = unpack(run.folder / SPLIT)
    if keys.keys() != {"train", "test"}:
        raise MixresError(f"{run.folder / SPLIT} is damaged. Restore it, or fit again.")
    return keys["train"].numpy(), keys["test"].numpy()
