"""The `ingest` command."""

import sys
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from mixres_ingest.fleet import Fleet
from mixres_ingest.importing import import_recordings
from mixres_ingest.keys import ensure_identity
from mixres_ingest.service import serve as run_service
from mixres_shared import flags
from mixres_shared.command_line import new_app, print_json, print_table, stop_on_signals
from mixres_shared.errors import MixresError, unreadable_files
from mixres_shared.mqtt import DEFAULT_PORT

app = new_app("Receive devices' batches, keep the store, and look after the fleet.")


@app.command()
def init(
    name: Annotated[str | None, Option("--name", metavar="NAME", help="The fleet's name in topics.")] = None,
    fleet: flags.FleetFolder = flags.DEFAULT_FLEET,
    as_json: flags.Json = False,
) -> None:
    """Make the fleet's release key, unless it has one, and show what devices must know."""
    identity = ensure_identity(fleet, name)
    if as_json:
        print_json(identity.model_dump())
    else:
        print(f"# For each device.toml. Back up {fleet / 'release-key.pem'}: devices trust no other key.")
        print(f'fleet = "{identity.name}"\nrelease_key = "{identity.release_key}"')


@app.command()
def serve(
    broker: Annotated[
        str | None, Option(metavar="URL", help="Join this broker, as in mqtt://HOST:1883, and start none.")
    ] = None,
    port: Annotated[
        int, Option(min=0, max=65535, metavar="N", help="The embedded broker's port on loopback; 0 for any.")
    ] = DEFAULT_PORT,
    fleet: flags.FleetFolder = flags.DEFAULT_FLEET,
    as_json: flags.Json = False,
) -> None:
    """Store devices' batches and deliver releases, until stopped."""

    def announce(url: str) -> None:
        if as_json:
            print_json({"broker": url})
        else:
            print(f"Serving {fleet} at {url}. Stop with Ctrl-C.", file=sys.stderr)

    run_service(Fleet(fleet), broker=broker, port=port, stop=stop_on_signals(), on_ready=announce)


@app.command("import")
def import_(
    path: Annotated[Path | None, Argument(help="A recording or a folder of them.", show_default=False)] = None,
    data: Annotated[Path | None, Option(metavar="DIR", help="The same as PATH.")] = None,
    pattern: flags.Pattern = None,
    rate: flags.Rate = None,
    window: flags.WindowSeconds = None,
    resolution: Annotated[str, Option(metavar="R", help="Store them at this resolution.")] = "full",
    full: flags.FullPick = None,
    test: flags.TestPick = None,
    stream: flags.StreamName = None,
    time_column: flags.TimeColumn = None,
    time_unit: flags.TimeUnit = None,
    label_column: flags.LabelColumn = None,
    decimal: flags.Decimal = None,
    labels: flags.Labels = None,
    fleet: flags.FleetFolder = flags.DEFAULT_FLEET,
    as_json: flags.Json = False,
) -> None:
    """Add recordings that you already hold. With --full, only those that it or --test picks."""
    source = path or data
    if source is None or (path and data):
        raise MixresError("Name one file or folder to import, as in `ingest import recordings/`.")
    result = import_recordings(
        Fleet(fleet),
        source,
        pattern=pattern,
        stream=stream,
        rate_hz=rate,
        window_seconds=window,
        resolution=resolution,
        full=full,
        test=test,
        time_column=time_column,
        time_unit=time_unit,
        label_column=label_column,
        decimal=decimal,
        labels=labels,
    )
    if as_json:
        print_json(asdict(result))
    elif result.recordings:
        repeats = f"; {result.already_stored:,} were stored already" if result.already_stored else ""
        print(f"Added {result.windows:,} windows of {result.recordings:,} recordings to '{result.stream}'{repeats}.")
    if result.problems:
        raise unreadable_files(result.problems, others_done=result.recordings > 0)


@app.command()
def status(fleet: flags.FleetFolder = flags.DEFAULT_FLEET, as_json: flags.Json = False) -> None:
    """Show the devices, and the windows by label and resolution."""
    report = Fleet(fleet).status()
    if as_json:
        print_json(report)
    elif not report["devices"]:
        print(f"{fleet} holds nothing yet. Add recordings with `ingest import`, or start `ingest serve`.")
    else:
        _print_status(report)


def _print_status(report: dict[str, Any]) -> None:
    def pairs(mapping: dict[str, object]) -> str:
        return ", ".join(f"{key}: {value}" for key, value in mapping.items() if value)

    def refusals(device: dict[str, Any]) -> dict[str, object]:
        return {f"refused release {each['number']}": each["reason"] for each in device.get("refusals", {}).values()}

    print_table(
        ("device", "windows", "wire bytes", "predictions", "release", "last heard", "notes"),
        (
            (
                *(device[key] for key in ("name", "windows", "wire_bytes", "predictions")),
                pairs(device.get("releases", {})),
                (device["last_heard"] or "").replace("T", " ").replace("+00:00", " UTC"),
                pairs(device.get("counts", {}) | refusals(device)),
            )
            for device in report["devices"]
        ),
    )
    for stream in report["streams"]:
        title = f"Stream {stream['name']}: {stream['windows']:,} windows; {stream['description']}"
        print_table(("resolution", "windows"), stream["resolutions"].items(), title=title)
        unlabelled = [("(unlabelled)", stream["unlabelled"])] if stream["unlabelled"] else []
        print_table(("label", "windows"), [*stream["labels"].items(), *unlabelled])
