"""`trainer deploy`: checking a run's model, saying what it will cost, and signing it."""

import logging
from collections.abc import Sequence
from functools import partial
from typing import Any

from mixres_ingest import Fleet, Release
from mixres_shared.amounts import about_bytes, about_seconds
from mixres_shared.errors import MixresError
from mixres_shared.model import Model
from mixres_trainer.deploying.comparing import check_not_worse
from mixres_trainer.runs import RunGiven, latest_run, model_file, open_run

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
    """Release a run's model, by default the latest. One that is clearly worse than the current one needs `force`."""
    given = latest_run(fleet.folder) if run is None else run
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
    if not force and (current := _current(fleet, planned)) and fleet.model(current["number"]) != content:
        check_not_worse(fleet, opened, model, current)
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


def _current(fleet: Fleet, planned: Release) -> dict[str, Any] | None:
    """The release that most of those devices run; if none runs any, the latest that has not halted."""
    own, devices = [each for each in fleet.releases() if each["stream"] == planned.stream], set(planned.devices)
    candidates = [each for each in own if not each["halted"] or devices & set(each["running"])]
    return max(candidates, key=lambda each: (len(devices & set(each["running"])), each["number"]), default=None)
