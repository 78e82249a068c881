"""The commands that keep data or lose it on purpose: `backup`, `verify`, `retain` and `erase`."""

import sys
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option, confirm

from mixres_ingest.cli.output import describe_erased, describe_expired, describe_rules, print_result
from mixres_ingest.fleet.api import Fleet
from mixres_shared import flags
from mixres_shared.errors import MixresError
from mixres_shared.terminal import printable


def backup(
    folder: Annotated[Path, Argument(metavar="DIR", help="A folder that is new, empty, or this fleet's backup.")],
    fleet: flags.FleetFolder = flags.DEFAULT_FLEET,
    as_json: flags.Json = False,
) -> None:
    """Copy the whole fleet to a folder, even while it is served.

    Only new files are copied. The backup is itself a fleet's folder: to restore it, copy it back.
    """
    made = Fleet(fleet).backup(folder)
    line = f"{made.path} now has version {made.version}. Copied {made.files:,} files of {made.bytes:,} bytes."
    print_result(as_json, asdict(made), line, *made.warnings)


def verify(
    folder: Annotated[Path | None, Argument(metavar="[DIR]", help="A backup to check, in place of the fleet.")] = None,
    fleet: flags.FleetFolder = flags.DEFAULT_FLEET,
    as_json: flags.Json = False,
) -> None:
    """Check every file of a store or a backup, and its keys.

    It changes nothing, and fails if it finds any problem.
    """
    found = Fleet(folder or fleet).verify()
    verdict = f"Problems: {len(found.problems):,}." if found.problems else "All is sound."
    line = f"Checked {found.files:,} files with {found.rows:,} rows. {verdict}"
    print_result(as_json, asdict(found), *found.problems, *found.notes, line)
    if found.problems:
        raise Exit(1)


def retain(
    rules: Annotated[
        list[str] | None,
        Argument(metavar="[RESOLUTION=DURATION]...", help="Such as full=30d, summaries=365d or full=forever."),
    ] = None,
    stream: Annotated[str | None, Option(metavar="NAME", help="Set the rules for this stream alone.")] = None,
    imported: Annotated[bool, Option("--imported", help="Let imported recordings expire too.")] = False,
    yes: Annotated[bool, Option("--yes", help="Do not ask first.")] = False,
    dry_run: flags.DryRun = False,
    fleet: flags.FleetFolder = flags.DEFAULT_FLEET,
    as_json: flags.Json = False,
) -> None:
    """Set how long each resolution is kept after it arrives, or show the rules.

    What is due is deleted for good: now, and from then on by `ingest serve`.
    """
    keep = dict(each.partition("=")[::2] for each in rules or ())
    if not all(keep.values()) or len(keep) < len(rules or ()):
        raise MixresError("Write each rule once, as RESOLUTION=DURATION, such as full=30d.")
    if keep and not (yes or dry_run) and sys.stdin.isatty():
        found = Fleet(fleet).retain(keep, stream=stream, imported=imported, dry_run=True)
        if found.rules:
            lines = [*describe_rules(found), *describe_expired(found, "This would now delete")]
            confirm(
                "\n".join([*map(printable, lines), "What expires cannot be brought back. Go on?"]), abort=True, err=True
            )
    result = Fleet(fleet).retain(keep, stream=stream, imported=imported, dry_run=dry_run)
    expired = describe_expired(result, "Would delete" if dry_run else "Deleted") if keep or dry_run else []
    print_result(as_json, asdict(result), *describe_rules(result), *expired)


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
