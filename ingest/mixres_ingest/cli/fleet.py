"""The commands `ingest policy` and `ingest request`."""

from dataclasses import asdict
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from mixres_ingest.cli.output import print_policies
from mixres_ingest.fleet.api import Fleet
from mixres_ingest.fleet.policies import KEYS
from mixres_ingest.fleet.requests import DEFAULT_LIMIT
from mixres_shared import flags
from mixres_shared.amounts import about_bytes
from mixres_shared.errors import MixresError
from mixres_shared.terminal import print_json, print_table
from mixres_shared.toml_file import read_toml


def policy(
    file: Annotated[Path | None, Argument(help="A TOML file with the flags as keys.", show_default=False)] = None,
    resolution: Annotated[str | None, Option(metavar="R", help="Of the summaries.")] = None,
    full_share: Annotated[str | None, Option(metavar="5%", help="Of windows, to send at full resolution too.")] = None,
    budget: Annotated[str | None, Option(metavar="2MB/day", help="For each device, per hour, day or month.")] = None,
    duty_cycle: Annotated[str | None, Option(metavar="1min/10min", help="Keep only that part of each period.")] = None,
    batch_delay: Annotated[str | None, Option(metavar="5min", help="How long summaries wait for others.")] = None,
    send: Annotated[str | None, Option(metavar="summaries|predictions", help="`predictions` sends them alone.")] = None,
    device: Annotated[list[str] | None, Option(metavar="A,B", help="For these, over the fleet's settings.")] = None,
    stream: Annotated[str | None, Option(metavar="NAME", help="For this stream only.")] = None,
    reset: Annotated[bool, Option("--reset", help="First drop the fleet's, or those devices', settings.")] = False,
    fleet: flags.FleetFolder = flags.DEFAULT_FLEET,
    as_json: flags.Json = False,
) -> None:
    """Set what devices send, or with no flags show it. What is not named stays, and `none` unsets."""
    keys = {key.replace("-", "_"): value for key, value in read_toml(file).items()} if file else {}
    streams = keys.pop("streams", {})
    if not isinstance(streams, dict) or not all(isinstance(each, dict) for each in streams.values()):
        raise MixresError(f"In {file}, `streams` holds a table for each stream, as in [streams.audio].")
    if unknown := keys.keys() - {*KEYS, "stream"}:
        raise MixresError(
            f"{file} has the unknown key '{min(unknown)}'. It takes {', '.join(KEYS)}, stream and streams."
        )
    flagged = dict(
        zip([*KEYS, "stream"], (resolution, full_share, budget, duty_cycle, batch_delay, send, stream), strict=True)
    )
    given = {key: str(value) for key, value in (keys | {k: v for k, v in flagged.items() if v is not None}).items()}
    # A flag outranks the file, also where that speaks of one stream.
    streams = {
        name: {
            key: value
            for key, value in table.items()
            if stream not in (None, name) or flagged.get(key.replace("-", "_")) is None
        }
        for name, table in streams.items()
    }
    own, numbers = Fleet(fleet), []
    if file or reset or device or given:
        numbers = own.set_policy(devices=flags.names(device), streams=streams, reset=reset, **given)
    policies = own.policies()
    if as_json:
        print_json({"signed": numbers, "policies": policies})
        return
    print_policies(policies)
    if numbers:
        print(f"Signed policy {', '.join(map(str, numbers))}. `ingest status` shows who follows it, and who refuses.")


def request(
    label: Annotated[list[str] | None, Option(metavar="A,B", help="Windows with these labels.")] = None,
    since: flags.Since = None,
    until: flags.Until = None,
    device: flags.Devices = None,
    subject: flags.Subjects = None,
    stream: flags.StreamName = None,
    limit: Annotated[int, Option(metavar="N", help="The most windows from each device.")] = DEFAULT_LIMIT,
    dry_run: flags.DryRun = False,
    fleet: flags.FleetFolder = flags.DEFAULT_FLEET,
    as_json: flags.Json = False,
) -> None:
    """Ask devices for recent windows at full resolution, by time or label."""
    picked = {"devices": flags.names(device), "subjects": flags.names(subject), "labels": flags.names(label)}
    asked = Fleet(fleet).request(**picked, since=since, until=until, stream=stream, limit=limit, dry_run=dry_run)
    if as_json:
        print_json({"requests": list(map(asdict, asked))})
        return
    rows = ((each.number or "", each.device, each.windows, about_bytes(each.raw_bytes)) for each in asked)
    print_table(("request", "device", "known windows", "at 16 bits"), rows)
    print(
        "Nothing was asked for." if dry_run else "Devices add any others that fit. `ingest status` shows their answers."
    )
