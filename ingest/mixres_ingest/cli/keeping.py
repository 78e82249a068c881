"""The commands that keep data or lose it on purpose: `backup`, `verify`, `retain` and `erase`."""

import sys
from dataclasses import asdict
from typing import Annotated

from typer import Option, confirm

from mixres_ingest.cli.output import describe_erased, print_result
from mixres_ingest.fleet.api import Fleet
from mixres_shared import flags


def erase(
    subject: Annotated[str | None, Option(metavar="NAME", help="The subject to erase.")] = None,
    device: Annotated[str | None, Option(metavar="NAME", help="The device to erase.")] = None,
    untimed: Annotated[
        str | None, Option(metavar="erase|keep", help="What to do with windows that have no time, on a shared device.")
    ] = None,
    yes: Annotated[bool, Option("--yes", help="Do not ask first.")] = False,
    dry_run: flags.DryRun = False,
    fleet: flags.FleetFolder = flags.DEFAULT_FLEET,
    as_json: flags.Json = False,
) -> None:
    """Remove a subject or a device from the store for good.

    They are removed from every version, and whatever they send later is refused.
    """
    if not (yes or dry_run) and sys.stdin.isatty():
        found = Fleet(fleet).erase(subject=subject, device=device, untimed=untimed, dry_run=True)
        lines = [*describe_erased(found, "This would erase"), "It cannot be undone. Go on?"]
        confirm("\n".join(lines), abort=True, err=True)
    erased = Fleet(fleet).erase(subject=subject, device=device, untimed=untimed, dry_run=dry_run)
    print_result(as_json, asdict(erased), *describe_erased(erased, "Would erase" if dry_run else "Erased"))
