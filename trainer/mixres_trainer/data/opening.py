"""Opening a fleet's store or arrays."""

from pathlib import Path

from mixres_ingest import Fleet, Selection
from mixres_shared.errors import MixresError
from mixres_trainer.data.arrays import Arrays
from mixres_trainer.data.windows import Windows
from mixres_trainer.runs import Run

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
