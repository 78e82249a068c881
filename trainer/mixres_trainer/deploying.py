"""`trainer deploy`: from a run to a signed release."""

from mixres_ingest import Fleet
from mixres_shared.errors import MixresError
from mixres_shared.model import Model
from mixres_trainer.runs import RunGiven, latest_run, model_file


def deploy(fleet: Fleet, run: RunGiven | None = None) -> int:
    """Release a run's model, by default the latest, to every device with its stream. Returns the release's number."""
    path = model_file(latest_run(fleet.folder) if run is None else run)
    content = path.read_bytes()
    try:
        stream = Model(content).stream
    except MixresError as error:
        raise MixresError(f"{path} was not deployed, as {error}. Fit again.") from None
    return fleet.release(content, stream=stream.name)
