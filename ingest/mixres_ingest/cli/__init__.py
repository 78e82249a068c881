"""The `ingest` command."""

import shlex
import sys
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

from typer import Argument, Option, confirm

from mixres_ingest.cli import fleet as commands
from mixres_ingest.cli.output import describe_erased, print_labelled, print_status
from mixres_ingest.datasets.export import export as export_dataset
from mixres_ingest.datasets.importing import import_recordings
from mixres_ingest.datasets.predictions import export_predictions
from mixres_ingest.datasets.selection import Selection
from mixres_ingest.fleet.api import Fleet
from mixres_ingest.fleet.trust.enrolment import set_up_broker
from mixres_ingest.fleet.trust.keys import ensure_identity
from mixres_ingest.service import serve as run_service
from mixres_ingest.store.storage import open_storage, use_s3
from mixres_shared import flags
from mixres_shared.command_line import App, stop_on_signals
from mixres_shared.errors import MixresError, unreadable_files
from mixres_shared.terminal import print_json, printable

app = App("Receive devices' batches, keep the store, and look after the fleet.")

DeviceName = Annotated[str, Argument(metavar="NAME", help="The device's name.", show_default=False)]
_NOT_TOLD = " The broker is not running on this machine, and will know when it starts."


@app.command()
def init(
    host: Annotated[
        str | None, Option(metavar="NAME", help="Set up Mosquitto with TLS, for devices that reach this machine so.")
    ] = None,
    port: Annotated[
        int | None, Option(min=1, max=65535, metavar="N", help="That broker's port. [default: 8883]")
    ] = None,
    name: Annotated[str | None, Option("--name", metavar="NAME", help="The fleet's name in topics.")] = None,
    store: Annotated[str | None, Option(metavar="URL", help="Keep the store at s3://BUCKET/PREFIX.")] = None,
    instance_credentials: Annotated[
        bool, Option("--instance-credentials", help="Without S3 keys, ask the cloud for this machine's role.")
    ] = False,
    fleet: flags.FleetFolder = flags.DEFAULT_FLEET,
    as_json: flags.Json = False,
) -> None:
    """Make the fleet's keys, unless it has them, and show what devices must know."""
    if (port and not host) or (instance_credentials and not store):
        raise MixresError("--port goes with --host, and --instance-credentials with --store.")
    if store:
        use_s3(fleet, store, instance_credentials=instance_credentials)
    open_storage(fleet)
    identity = ensure_identity(fleet, name)
    config = None if host is None else set_up_broker(fleet, host, port).config
    if as_json:
        print_json(identity.model_dump() | ({"mosquitto_config": str(config)} if config else {}))
    elif config:
        print(printable(f"Back up {fleet}: devices trust no other keys. Enrol each with `ingest enroll NAME`."))
        print(printable(f"`ingest serve` starts the broker. To run it apart: mosquitto -c {shlex.quote(str(config))}"))
    else:
        print(printable(f"# For each device.toml. Back up {fleet / 'release-key.pem'}: devices trust no other key."))
        print(f'fleet = "{identity.name}"\nrelease_key = "{identity.release_key}"')


@app.command()
def enroll(
    name: DeviceName,
    out: Annotated[Path | None, Option(metavar="FILE", help="[default: NAME.bundle]")] = None,
    fleet: flags.FleetFolder = flags.DEFAULT_FLEET,
    as_json: flags.Json = False,
) -> None:
    """Let a device join, and write the bundle that its `device init` takes."""
    bundle = out or Path(f"{name}.bundle")
    is_told = Fleet(fleet).enroll(name, bundle)
    if as_json:
        print_json({"bundle": str(bundle), "broker_reloaded": is_told})
    else:
        advice = f"It holds a secret key: move it to the device, and run `device init {bundle.name}` there."
        print(printable(f"Wrote {bundle}. {advice}{'' if is_told else _NOT_TOLD}"))


@app.command()
def revoke(name: DeviceName, fleet: flags.FleetFolder = flags.DEFAULT_FLEET, as_json: flags.Json = False) -> None:
    """End a device's enrolment. What it has sent stays."""
    is_told = Fleet(fleet).revoke(name)
    if as_json:
        print_json({"broker_reloaded": is_told})
    else:
        print(f"Revoked {name}.{'' if is_told else _NOT_TOLD}")


@app.command()
def serve(
    broker: Annotated[
        str | None, Option(metavar="URL", help="Join this broker, as in mqtts://HOST:8883, and start none.")
    ] = None,
    port: Annotated[
        int | None,
        Option(
            min=0, max=65535, metavar="N", help="The embedded broker's port on loopback; 0 for any. [default: 1883]"
        ),
    ] = None,
    share: Annotated[
        bool, Option("--share", help="Split the load with other workers, by a shared subscription.")
    ] = False,
    http: Annotated[
        str | None, Option(metavar="[HOST:]PORT", help="For the page and /metrics. [default: 127.0.0.1:9883]")
    ] = None,
    ca: Annotated[Path | None, Option(metavar="FILE", help="Who vouches for --broker. [default: the system's]")] = None,
    certificate: Annotated[Path | None, Option(metavar="FILE", help="A client certificate for --broker.")] = None,
    key: Annotated[Path | None, Option(metavar="FILE", help="Its key, unless that file holds it.")] = None,
    username: Annotated[str | None, Option(metavar="NAME", help="A user name for --broker.")] = None,
    password_file: Annotated[Path | None, Option(metavar="FILE", help="[default: $MIXRES_BROKER_PASSWORD]")] = None,
    trusted_network: flags.TrustedNetwork = False,
    fleet: flags.FleetFolder = flags.DEFAULT_FLEET,
    as_json: flags.Json = False,
) -> None:
    """Store devices' batches and deliver releases, policies and requests, until stopped."""

    def announce(urls: dict[str, str]) -> None:
        if as_json:
            print_json(urls)
        else:
            print(
                f"Serving {fleet} at {urls['broker']}, and its page at {urls['http']}. Stop with Ctrl-C.",
                file=sys.stderr,
            )

    run_service(
        Fleet(fleet),
        broker=broker,
        port=port,
        share=share,
        http=http,
        ca=ca,
        certificate=certificate,
        key=key,
        username=username,
        password_file=password_file,
        stop=stop_on_signals(),
        on_ready=announce,
        trusted_network=trusted_network,
    )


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
    timezone: flags.Timezone = None,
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
        timezone=timezone,
        labels=labels,
    )
    if as_json:
        print_json(asdict(result))
    elif result.recordings:
        repeats = f"; {result.already_stored:,} were stored already, or are copies" if result.already_stored else ""
        repeats += f"; {result.erased:,} are of someone who was erased" if result.erased else ""
        print(f"Added {result.windows:,} windows of {result.recordings:,} recordings to '{result.stream}'{repeats}.")
    if result.problems:
        raise unreadable_files(result.problems, others_done=result.recordings > 0)


@app.command()
def label(
    diary: Annotated[Path, Argument(help="CSV or XLSX: subject, start, end, and label or device.", show_default=False)],
    timezone: flags.Timezone = None,
    dates: Annotated[
        str | None, Option(metavar="day-first|month-first", help="The order of dates like 01/02/2024.")
    ] = None,
    stream: Annotated[str | None, Option(metavar="NAME", help="Label only this stream.")] = None,
    dry_run: flags.DryRun = False,
    fleet: flags.FleetFolder = flags.DEFAULT_FLEET,
    as_json: flags.Json = False,
) -> None:
    """Label windows from a diary, correcting earlier labels; or say who had which device when."""
    result = Fleet(fleet).label(diary, timezone=timezone, dates=dates, stream=stream, dry_run=dry_run)
    if as_json:
        print_json(asdict(result))
    else:
        print_labelled(result, dry_run=dry_run)


@app.command()
def export(
    out: Annotated[Path, Argument(help="The Parquet file to write; for predictions, also CSV.", show_default=False)],
    what: Annotated[
        str, Option(metavar="windows|predictions|bouts|daily", help="The signal, or what models said of it.")
    ] = "windows",
    min_confidence: Annotated[float | None, Option(metavar="P", help="A prediction below this is `unknown`.")] = None,
    timezone: Annotated[str | None, Option(metavar="ZONE", help="Whose days and clock to use. [default: UTC]")] = None,
    stream: flags.StreamName = None,
    version: flags.Version = None,
    device: flags.Devices = None,
    subject: flags.Subjects = None,
    label: flags.SelectedLabels = None,
    resolution: flags.Resolutions = None,
    since: flags.Since = None,
    until: flags.Until = None,
    fleet: flags.FleetFolder = flags.DEFAULT_FLEET,
    as_json: flags.Json = False,
) -> None:
    """Write a dataset as decoded Parquet; or predictions, by window, as timed bouts, or as daily totals."""
    selection = Selection(**flags.selection(device, subject, label, resolution), since=since, until=until)
    if what != "windows":
        if version:
            raise MixresError("Predictions have no versions. Leave out --version.")
        rows = export_predictions(
            Fleet(fleet),
            out,
            what=what,
            min_confidence=min_confidence or 0,
            timezone=timezone,
            stream=stream,
            selection=selection,
        )
        if as_json:
            print_json({"path": str(out), "rows": rows})
        else:
            print(printable(f"Wrote {rows:,} {'row' if rows == 1 else 'rows'} to {out}."))
        return
    if min_confidence is not None or timezone:
        raise MixresError("--min-confidence and --timezone are for --what predictions, bouts or daily.")
    dataset = Fleet(fleet).dataset(stream, version=version, selection=selection)
    windows = export_dataset(dataset, out)
    if as_json:
        print_json({"path": str(out), "windows": windows, "version": dataset.version})
    else:
        print(printable(f"Wrote {windows:,} windows to {out}, from version {dataset.version} of the store."))


@app.command()
def erase(
    subject: Annotated[str | None, Option(metavar="NAME", help="The subject to erase.")] = None,
    device: Annotated[str | None, Option(metavar="NAME", help="The device to erase.")] = None,
    yes: Annotated[bool, Option("--yes", help="Do not ask first.")] = False,
    dry_run: flags.DryRun = False,
    fleet: flags.FleetFolder = flags.DEFAULT_FLEET,
    as_json: flags.Json = False,
) -> None:
    """Remove a subject or a device for good, from every version, and refuse what they send later."""

    if not (yes or dry_run) and sys.stdin.isatty():
        found = Fleet(fleet).erase(subject=subject, device=device, dry_run=True)
        confirm(f"{describe_erased(found, 'This would erase')}\nIt cannot be undone. Go on?", abort=True, err=True)
    erased = Fleet(fleet).erase(subject=subject, device=device, dry_run=dry_run)
    if as_json:
        print_json(asdict(erased))
    else:
        print(describe_erased(erased, "Would erase" if dry_run else "Erased"))


app.command()(commands.policy)
app.command()(commands.request)


@app.command()
def status(fleet: flags.FleetFolder = flags.DEFAULT_FLEET, as_json: flags.Json = False) -> None:
    """Show each device's state, the rollout, and windows and bytes by resolution and label."""
    report = Fleet(fleet).status()
    if as_json:
        print_json(report)
    elif not any(report[key] for key in ("devices", "quarantined", "releases", "policies")):
        print(printable(f"{fleet} holds nothing yet. Add recordings with `ingest import`, or start `ingest serve`."))
    else:
        print_status(report)
