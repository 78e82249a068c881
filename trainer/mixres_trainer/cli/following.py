"""Showing a rollout's progress as devices report in."""

import sys
import time
from typing import Any

from mixres_ingest import Fleet
from mixres_shared.amounts import about_bytes
from mixres_shared.command_line import printable

_POLL_SECONDS = 0.5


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
