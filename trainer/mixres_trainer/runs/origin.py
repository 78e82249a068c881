"""Opening a fleet's store or arrays, and checking what is asked of them."""

from collections.abc import Sequence
from pathlib import Path

from mixres_ingest import Fleet, Selection
from mixres_shared.errors import MixresError
from mixres_shared.signal.resolution import Resolution, parse_resolution
from mixres_shared.stream import Stream
from mixres_trainer.data.arrays import Arrays
from mixres_trainer.data.windows import Windows
from mixres_trainer.runs.run import Run

Data = Fleet | Arrays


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
