"""`trainer deploy`: checking a run's model, saying what it will cost, and signing it."""

import logging
from collections.abc import Sequence
from functools import partial
from typing import Any

from mixres_ingest import Fleet, Release
from mixres_shared.amounts import about_bytes, about_seconds
from mixres_shared.errors import MixresError
from mixres_shared.model import Model
from mixres_trainer.runs.release_checks import check_model
from mixres_trainer.runs.run import Run, RunGiven, fleet_runs, latest_run, model_file, open_run

_log = logging.getLogger(__name__)


def deploy(
    fleet: Fleet,
    run: RunGiven | None = None,
    *,
    devices: Sequence[str] = (),
    percent: float | None = None,
    stages: Sequence[float] = (),
    soak_seconds: float = 600,
    force: bool = False,
    dry_run: bool = False,
) -> Release:
    """Release a run's model, by default the latest run's.

    Unless `force` is set, the model must clearly beat always answering the commonest label, and must not be clearly
    worse than a model that it replaces. It is also refused if there are too few held-out windows to tell.
    """
    given = _default_run(fleet) if run is None else run
    path, opened = model_file(given), open_run(given)
    try:
        model = Model(content := path.read_bytes())
    except MixresError as error:
        raise MixresError(f"{path} was not deployed, as {error}. Fit again.") from None
    release = partial(
        fleet.release,
        content,
        devices=devices,
        percent=percent,
        stages=stages,
        soak_seconds=soak_seconds,
        run=str(opened.folder.resolve()),
    )
    planned = release(dry_run=True)
    if not force:
        check_model(fleet, opened, path, model, _replaced(fleet, planned, content))
    say_cost(planned)
    return planned if dry_run else release()


def say_cost(planned: Release) -> None:
    size, count = about_bytes(planned.model_bytes), len(planned.devices)
    if count:
        cost = f"reaching {count:,} known device{'s' * (count > 1)} takes {about_bytes(planned.total_bytes)} at most"
    else:
        cost = f"no known device has the stream '{planned.stream}' and the fleet's key, and each that comes takes that"
    slowest = f"; the tightest budget needs {about_seconds(planned.slowest_seconds)} or more for it" * (
        planned.slowest_seconds > 0
    )
    _log.info("the model has %s: %s%s", size, cost, slowest)


def _default_run(fleet: Fleet) -> Run:
    """The latest run. A baseline is fitted to be measured, so it is not taken unnamed while there is another."""
    latest = latest_run(fleet.folder)
    if latest.is_baseline:
        for other in fleet_runs(fleet.folder):
            if not other.is_baseline and other.stream == latest.stream:
                raise MixresError(
                    f"The latest run, {latest.folder}, is a --full-only baseline, which left the summaries out. "
                    f"Name the run to deploy: that one, or {other.folder}."
                )
    return latest


def _replaced(fleet: Fleet, planned: Release, content: bytes) -> list[dict[str, Any]]:
    """One release for each other model that the planned devices run or are about to get, the newest first.

    If none of the devices has been heard from, the latest release that has not halted stands for what they run.
    """
    own = [each for each in reversed(fleet.releases()) if each["stream"] == planned.stream]
    left, found = set(planned.devices), []
    for release in own:
        due = [] if release["halted"] else [*release["fetching"], *release["waiting"], *release["offline"]]
        if holders := left & {*release["running"], *due}:
            found.append(release)
            left -= holders
    if not planned.devices:
        found = [each for each in own if not each["halted"]][:1]
    by_model = {fleet.model(each["number"]): each for each in reversed(found)}
    return [release for model, release in reversed(by_model.items()) if model != content]
