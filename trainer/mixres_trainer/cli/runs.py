"""The commands `trainer deploy` and `trainer rollback`, which show a rollout's progress as devices report in."""

import sys
import time
from dataclasses import asdict
from typing import Annotated, Any

from typer import Option

from mixres_ingest import Fleet, Release
from mixres_shared import flags
from mixres_shared.amounts import about_bytes, parse_seconds
from mixres_shared.errors import MixresError
from mixres_shared.terminal import print_json, printable
from mixres_trainer.runs import deploy as releasing

_POLL_SECONDS = 0.5
Devices = Annotated[list[str] | None, Option("--device", metavar="A,B", help="Only these devices.")]
Wait = Annotated[str, Option(metavar="TIME", help="Show progress until nothing has changed for this long; 0 for none.")]


def follow(fleet: Fleet, number: int, patience_seconds: float) -> dict[str, Any]:
    """Until it halts, or no online device is left to come, or nothing has changed for that long. Gives its state."""
    said, failed, deadline, settled = "", set[str](), time.monotonic() + patience_seconds, None
    while True:
        release, now = next(each for each in fleet.releases() if each["number"] == number), time.monotonic()
        for device in release["failed"].keys() - failed:
            print(printable(f"{device} refused it: {release['failed'][device]}"), file=sys.stderr)
            failed.add(device)
        if (line := describe(release)) != said:
            print(said := line, file=sys.stderr)
            deadline = now + patience_seconds
        if release["state"] != "rolling out":  # after a failure, `serve` takes a moment to halt it
            settled = settled or now + (2.5 if failed and not release["halted"] else 0)
        if now >= min(deadline, settled or deadline):
            return release
        time.sleep(_POLL_SECONDS)


def describe(release: dict[str, Any]) -> str:
    names = {
        "fetching": "fetching",
        "waiting": "to come",
        "later": "in later stages",
        "offline": "offline",
        "failed": "failed",
    }
    parts = [f"{len(release[key]):,} {name}" for key, name in names.items() if release[key]]
    if release["fetched_bytes"]:
        parts[0] += f" ({about_bytes(release['fetched_bytes'])} so far)"
    stage = f", stage {release['stage']} of {release['stages']}" if release["stages"] > 1 else ""
    return ", ".join([f"Release {release['number']}{stage}: {len(release['running']):,} running", *parts])


def deploy(
    run: flags.RunFolder = None,
    device: Devices = None,
    percent: Annotated[str | None, Option(metavar="P", help="Only this percentage of the devices.")] = None,
    stages: Annotated[str | None, Option(metavar="10,50", help="Percentages to go through first.")] = None,
    soak: Annotated[str, Option(metavar="TIME", help="How long a stage must run it before the next.")] = "10min",
    force: Annotated[bool, Option("--force", help="Even if it fails its checks, or cannot be checked.")] = False,
    dry_run: flags.DryRun = False,
    wait: Wait = "30s",
    fleet: flags.FleetFolder = flags.DEFAULT_FLEET,
    as_json: flags.Json = False,
) -> None:
    """Sign a run's model as a release. `ingest serve` delivers it, also to devices that connect later."""
    patience = parse_seconds(wait)
    release = releasing.deploy(
        Fleet(fleet),
        run,
        devices=flags.names(device),
        percent=None if percent is None else _percent(percent),
        stages=[] if stages is None else list(map(_percent, stages.split(","))),
        soak_seconds=parse_seconds(soak),
        force=force,
        dry_run=dry_run,
    )
    _conclude(Fleet(fleet), release, patience, as_json)


def rollback(
    to: Annotated[int | None, Option(metavar="N", help="That release's model. [default: the one before]")] = None,
    stream: flags.StreamName = None,
    device: Devices = None,
    dry_run: flags.DryRun = False,
    wait: Wait = "30s",
    fleet: flags.FleetFolder = flags.DEFAULT_FLEET,
    as_json: flags.Json = False,
) -> None:
    """Sign an earlier model as a new release."""
    own, devices, patience = Fleet(fleet), flags.names(device), parse_seconds(wait)
    releasing.say_cost(release := own.rollback(stream=stream, to=to, devices=devices, dry_run=True))
    _conclude(own, release if dry_run else own.rollback(stream=stream, to=to, devices=devices), patience, as_json)


def _conclude(fleet: Fleet, release: Release, patience_seconds: float, as_json: bool) -> None:
    what = f"the model of release {release.restores}" if release.restores else "the model"
    if not as_json:
        print(f"Signed {what} as release {release.number}." if release.number else f"Would sign {what}.", flush=True)
    rollout = follow(fleet, release.number, patience_seconds) if release.number else None
    if as_json:
        print_json(
            {
                "release": release.number,
                **{k: v for k, v in asdict(release).items() if k != "number"},
                "rollout": rollout,
            }
        )
    if rollout and rollout["halted"]:
        advice = " Some devices run it: roll back, or deploy another." if rollout["running"] else ""
        raise MixresError(f"Release {release.number} has halted: {rollout['halted']}.{advice}")
    if rollout and not as_json and (rollout["state"] == "rolling out" or rollout["offline"] or not rollout["running"]):
        print("`ingest serve` goes on delivering it, and `ingest status` shows how far it has come.")


def _percent(text: str) -> float:
    try:
        return float(text.strip().removesuffix("%"))
    except ValueError:
        raise MixresError(f"Cannot read the percentage {text[:40]!r}. Write it like 10.") from None
