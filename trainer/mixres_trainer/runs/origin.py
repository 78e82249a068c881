"""The data that a run comes from: opening a store or arrays, and finding the run's split in them again."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from mixres_ingest import Fleet, Selection
from mixres_shared.errors import MixresError
from mixres_shared.signal.resolution import Resolution, parse_resolution
from mixres_shared.stream import Stream
from mixres_trainer.data.archives import pack, unpack
from mixres_trainer.data.arrays import Arrays
from mixres_trainer.data.split import Split
from mixres_trainer.data.windows import Integers, Mask, Windows
from mixres_trainer.runs.run import SPLIT, Run

Data = Fleet | Arrays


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


def runs_folder(data: Data) -> Path:
    if not isinstance(data, Fleet | Arrays):
        raise MixresError(f"The data must be a Fleet or Arrays, not {type(data).__name__}.")
    return data.folder / "runs" if isinstance(data, Fleet) else Path("runs")


def open_windows(data: Data, stream: str | None, version: str | None, selection: Selection | None) -> Windows:
    runs_folder(data)
    if isinstance(data, Fleet):
        return Windows(data.dataset(stream, version=version, selection=selection))
    return Windows(data)


def check_seed(seed: int) -> None:
    if not 0 <= seed < 2**32:
        raise MixresError(f"A seed is between 0 and {2**32 - 1}, not {seed}.")


def parse_resolutions(texts: Sequence[str], stream: Stream) -> list[Resolution]:
    """Each once. Refuses those that do not suit the stream."""
    found = list(dict.fromkeys(map(parse_resolution, [texts] if isinstance(texts, str) else texts)))
    for each in found:
        each.shape(stream)
    return found


def open_as_run(run: Run, data: Data, version: str | None) -> Windows:
    """The run's stream, at those resolutions that it took."""
    resolutions = run.config["selection"].get("resolutions", ()) if version == run.store_version else ()
    return open_windows(data, run.config["stream"] or run.stream, version, Selection(resolutions=resolutions))
