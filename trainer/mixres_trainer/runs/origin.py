"""The data that a run comes from: opening a store or arrays, and finding the run's split in them again."""

from collections.abc import Sequence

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
"""What a model can be fitted on."""


def check_data(data: object) -> None:
    """Refuse anything but a Fleet or Arrays."""
    if not isinstance(data, Fleet | Arrays):
        raise MixresError(f"The data must be a Fleet or Arrays, not {type(data).__name__}.")


def open_windows(data: Data, stream: str | None, version: str | None, selection: Selection | None) -> Windows:
    """Return the windows of arrays, or the selected windows of one stream at one version of a fleet's store."""
    check_data(data)
    return Windows(data.dataset(stream, version=version, selection=selection) if isinstance(data, Fleet) else data)


def reopen_windows(run: Run, data: Data, version: str | None) -> Windows:
    """Open a run's stream again. At the run's own version of the store, take only the resolutions that it took."""
    resolutions = run.config.selection.get("resolutions", ()) if version == run.store_version else ()
    return open_windows(data, run.config.stream or run.stream, version, Selection(resolutions=resolutions))


def pack_split(windows: Windows, train: Mask, test: Mask, start_from: Run | None) -> bytes:
    """Return the content of a run's split.npz, which holds the keys of its training and its test windows.

    A fine-tuned model has also seen all that `start_from` trained on, so those keys are included.
    """
    trained = np.union1d(windows.keys[train], recorded_keys(start_from)[0]) if start_from else windows.keys[train]
    return pack({"train": trained, "test": windows.keys[test]})


def recorded_split(run: Run, windows: Windows) -> Split:
    """Return which of these windows a run trained on and tested on. Refuse windows of another kind of signal."""
    if not windows.stream.matches(stream := run.front_end.stream):
        given = f"'{windows.stream.name}' ({windows.stream})"
        raise MixresError(f"{run.folder} is for '{stream.name}' ({stream}), not {given}.")
    train, test = (np.isin(windows.keys, keys) for keys in recorded_keys(run))
    return Split(train, test & (windows.label.codes >= 0), run.test_split)


def recorded_keys(run: Run) -> tuple[Integers, Integers]:
    """Return the keys of a run's training windows, and those of its test windows."""
    keys = unpack(run.folder / SPLIT)
    if keys.keys() != {"train", "test"}:
        raise MixresError(f"{run.folder / SPLIT} is damaged. Restore it, or fit again.")
    return keys["train"], keys["test"]


def check_seed(seed: int) -> None:
    """Refuse a seed that does not fit into 32 unsigned bits."""
    if not 0 <= seed < 2**32:
        raise MixresError(f"A seed is between 0 and {2**32 - 1}, not {seed}.")


def parse_resolutions(texts: Sequence[str], stream: Stream) -> list[Resolution]:
    """Parse resolutions, dropping repeats and refusing any that does not suit the stream."""
    found = list(dict.fromkeys(map(parse_resolution, [texts] if isinstance(texts, str) else texts)))
    for each in found:
        each.shape(stream)
    return found
