"""`trainer deploy`: from a run to a signed release."""

import os

from mixres_ingest import Fleet
from mixres_shared.errors import MixresError
from mixres_shared.model import Model
from mixres_trainer.runs import Run, latest_run


def deploy(fleet: Fleet, run: Run | str | os.PathLike[str] | None = None) -> int:
    """Release a run's model, by default the latest, to every device with its stream. Returns the release's number."""
    if not isinstance(run, Run):
        run = latest_run(fleet.folder) if run is None else Run.open(run)
    content = run.model.read_bytes()
    try:
        stream = Model(content).stream
    except MixresError as error:
        raise MixresError(f"{run.model} was not deployed, as {error}. Fit again.") from None
    return fleet.release(content, stream=stream.name)
