"""The `device` command."""

import shlex
import sys
import threading
from contextlib import redirect_stdout
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from mixres_device import agent as service, emulator
from mixres_device.capture.check import broker_problem, check_streams
from mixres_device.capture.labels import set_label
from mixres_device.cli import setup as installing
from mixres_device.cli.agent import (
    describe_label,
    print_description,
    print_predictions,
    print_predictions_as_json,
    print_status,
)
from mixres_device.cli.plot import preview
from mixres_device.config import load_config
from mixres_device.inference import offline as predicting
from mixres_device.inference.hooks import print_line
from mixres_device.sources.files import Recordings
from mixres_device.sources.source import Source
from mixres_device.sources.synthetic import Synthetic
from mixres_device.status import read_status
from mixres_shared import flags
from mixres_shared.amounts import parse_bytes, parse_seconds
from mixres_shared.command_line import App, stop_on_signals
from mixres_shared.errors import MixresError, unreadable_files
from mixres_shared.mqtt import DEFAULT_BROKER, Broker
from mixres_shared.recordings import ReadOptions
from mixres_shared.recordings.describe import describe
from mixres_shared.security import Bundle
from mixres_shared.signal.resolution import parse_resolution
from mixres_shared.terminal import print_json, print_table, printable
from mixres_shared.windowing.settings import StreamSettings
from mixres_shared.wire.signed import FleetIdentity

app = App("Summarise a device's streams, send them to ingest, and run the models that come back.")

ConfigFile = Annotated[Path, Option("--config", metavar="FILE", help="The device's config.")]
BrokerUrl = Annotated[str, Option("--broker", metavar="URL", help="The broker that `ingest serve` uses.")]
DEFAULT_CONFIG = Path("device.toml")
_TOTALS = ("windows_sent", "predictions_sent", "raw_bytes", "wire_bytes", "still_spooled")


@app.command()
def init(
    bundle: Annotated[Path | None, Argument(help="What `ingest enroll` wrote.", show_default=False)] = None,
    source: Annotated[
        str | None,
        Option(
            metavar="TYPE",
            help="microphone, serial, stdin, pcm, folder, python, recordings or synthetic. "
            "[default: synthetic; with --private, microphone]",
        ),
    ] = None,
    name: Annotated[str | None, Option("--name", metavar="NAME", help="[default: from this machine's]")] = None,
    broker: BrokerUrl = DEFAULT_BROKER,
    trusted_network: flags.TrustedNetwork = False,
    private: Annotated[bool, Option("--private", help="Withhold speech, and send other sound coarsely.")] = False,
    systemd: Annotated[bool, Option("--systemd", help="Write a unit for the config, which may exist.")] = False,
    config: ConfigFile = DEFAULT_CONFIG,
    fleet: flags.FleetFolder = flags.DEFAULT_FLEET,
) -> None:
    """Write a commented config. The fleet's name and key come from the bundle, or from its folder if that is here."""
    chosen = source or ("microphone" if private else "synthetic")
    if bundle:
        if name or broker != DEFAULT_BROKER or (config.exists() and (source or private)):
            raise MixresError("A bundle gives the name and the broker, and never changes a config that exists.")
        is_new = installing.take_bundle(Bundle.read(bundle), config, source=chosen, private=private)
        done = f"Wrote {config} and its credentials" if is_new else f"Renewed the credentials of {config}"
        print(printable(f"{done}. Delete {bundle}, and try them with `device run --check`."))
    elif not (systemd and config.exists()) or source or name or private or broker != DEFAULT_BROKER:
        installing.write_config(
            config,
            name=installing.default_name(broker) if name is None else name,
            broker=broker,
            trusted_network=trusted_network,
            source=chosen,
            private=private,
            fleet=FleetIdentity.read(fleet),
        )
        print(printable(f"Wrote {config}. Each device needs its own `name` in it. Try it with `device run --check`."))
    if systemd:
        if any(stream.source.reads_stdin for stream in load_config(config).streams.values()):
            raise MixresError(f"{config} reads standard input, which a service does not have. Use another source.")
        unit = shlex.quote(str(installing.write_unit(config)))
        print(printable(f"Wrote a unit. Start it now and at every boot with: sudo systemctl enable --now {unit}"))


@app.command()
def run(
    config: ConfigFile = DEFAULT_CONFIG,
    check: Annotated[bool, Option("--check", help="Only try the config, the sources and the broker.")] = False,
    predictions: Annotated[
        bool, Option("--predictions", help="Print each prediction as it is made, as a line of JSON.")
    ] = False,
    as_json: flags.Json = False,
) -> None:
    """Run the agent until its sources end or it is stopped."""
    if predictions and (as_json or check):
        raise MixresError("--predictions takes standard output for itself. Leave out --json and --check.")
    if not check:
        stop = stop_on_signals()
        report = service.run(config, stop=stop, on_prediction=print_line if predictions else None)
        with redirect_stdout(sys.stderr if predictions else sys.stdout):
            _finish({"": report}, stop, as_json)
        return
    loaded = load_config(config)
    problem, streams = broker_problem(loaded), check_streams(loaded)
    if as_json:
        print_json({"streams": {name: asdict(each) for name, each in streams.items()}, "broker_problem": problem})
        return
    rows = ((name, each.description or "no files yet", each.resolution or "") for name, each in streams.items())
    print_table(("stream", "signal", "resolution"), rows, title=f"{config} and its sources work.")
    print(printable(f"{problem}. The agent will spool until it can." if problem else f"{loaded.broker} answers."))


@app.command()
def status(config: ConfigFile = DEFAULT_CONFIG, as_json: flags.Json = False) -> None:
    """Show whether the agent runs, what it captures, what its spool holds, and what it has lost."""
    found = read_status(load_config(config))
    if as_json:
        print_json(found.model_dump())
    else:
        print_status(found)


@app.command()
def label(
    text: Annotated[str | None, Argument(metavar="[LABEL]", help="What is going on now.", show_default=False)] = None,
    clear: Annotated[bool, Option("--clear", help="Stop labelling.")] = False,
    duration: Annotated[
        str | None,
        Option("--for", metavar="TIME", help="Hold it this long, like 90s or 8h, even if the agent restarts."),
    ] = None,
    stream: Annotated[str | None, Option(metavar="NAME", help="Label only this stream.")] = None,
    config: ConfigFile = DEFAULT_CONFIG,
) -> None:
    """Label what live sources capture from now on. The label ends when the agent stops, or after an hour."""
    if clear == (text is not None):
        raise MixresError("Give a label, as in `device label walking`, or --clear.")
    loaded, seconds = load_config(config), None if duration is None else parse_seconds(duration)
    is_running = read_status(loaded).running
    for name, new in set_label(loaded, text, stream=stream, seconds=seconds, is_running=is_running).items():
        if new:
            print(describe_label(name, new.label, new.until, ends_with_agent=new.ends_with is not None))
        else:
            print(f"{name} is unlabelled from now on.")
    if not is_running:
        print("The agent is not running.")


@app.command()
def inspect(
    file: Annotated[Path, Argument(help="A recording.", show_default=False)],
    rate: flags.Rate = None,
    time_column: flags.TimeColumn = None,
    time_unit: flags.TimeUnit = None,
    label_column: flags.LabelColumn = None,
    decimal: flags.Decimal = None,
    plot: Annotated[Path | None, Option(metavar="FILE", help="Draw the signal beside each resolution.")] = None,
    resolution: Annotated[
        list[str] | None, Option(metavar="R", help="A resolution to measure and draw; may be repeated.")
    ] = None,
    window: flags.WindowSeconds = None,
    as_json: flags.Json = False,
) -> None:
    """Show how a file is read, and with --plot or --resolution, what sending it would take."""
    options = ReadOptions(rate, time_column, time_unit, label_column, decimal)
    found, costs = describe(file, options), {}
    if plot or resolution:
        previews = preview(file, options, StreamSettings.from_flags(window_seconds=window), resolution or [])
        costs = {"raw": previews.raw_bytes} | {str(each.resolution): each.batch_bytes for each in previews.each}
        if plot:
            from mixres_device.cli.plot import plot as draw  # matplotlib is slow to load

            draw(previews, printable(file.name), plot)
    if as_json:
        print_json(asdict(found) | ({"bytes": costs} if costs else {}))
        return
    print_description(str(file), found)
    if costs:
        print_table(
            ("resolution", "bytes"),
            costs.items(),
            title=f"Its first windows ({len(previews.windows):,}), as one batch:",
        )


@app.command()
def predict(
    model: Annotated[Path, Argument(help="An ONNX file that `trainer fit` wrote.", show_default=False)],
    path: Annotated[Path, Argument(help="A recording or a folder of them.", show_default=False)],
    rate: flags.Rate = None,
    time_column: flags.TimeColumn = None,
    time_unit: flags.TimeUnit = None,
    decimal: flags.Decimal = None,
    as_json: flags.Json = False,
) -> None:
    """Classify each window of some recordings."""
    found = predicting.predict(model, path, rate_hz=rate, time_column=time_column, time_unit=time_unit, decimal=decimal)
    (print_predictions_as_json if as_json else print_predictions)(found)


@app.command()
def emulate(
    data: Annotated[
        Path | None, Option(metavar="DIR", help="Recordings to replay. [default: the synthetic wearable]")
    ] = None,
    pattern: flags.Pattern = None,
    rate: flags.Rate = None,
    window: flags.WindowSeconds = None,
    resolution: flags.ResolutionText = None,
    full: flags.FullPick = None,
    test: flags.TestPick = None,
    held_out: Annotated[
        bool, Option("--held-out", help="Replay what --test picks instead, and send predictions alone.")
    ] = False,
    devices: Annotated[
        int | None, Option(min=1, max=100_000, metavar="N", help="[default: one a subject; 4 synthetic ones]")
    ] = None,
    seconds: Annotated[float, Option(metavar="S", help="How much signal a synthetic wearable makes.")] = 600,
    speed: Annotated[float | None, Option(metavar="X", help="Times real time. [default: as fast as it goes]")] = None,
    batch_delay: Annotated[float, Option(metavar="SECONDS", help="How long summaries wait for others.")] = 300,
    ring: Annotated[
        str | None, Option(metavar="SIZE", help="Keep this much at full resolution for requests, like 10MB.")
    ] = None,
    broker: BrokerUrl = DEFAULT_BROKER,
    trusted_network: flags.TrustedNetwork = False,
    state: Annotated[Path | None, Option(metavar="DIR", help="Keep the devices' spools and models here.")] = None,
    stream: flags.StreamName = None,
    time_column: flags.TimeColumn = None,
    time_unit: flags.TimeUnit = None,
    label_column: flags.LabelColumn = None,
    decimal: flags.Decimal = None,
    timezone: flags.Timezone = None,
    labels: flags.Labels = None,
    seed: flags.Seed = 0,
    fleet: flags.FleetFolder = flags.DEFAULT_FLEET,
    as_json: flags.Json = False,
) -> None:
    """Run many devices in one process. They send the recordings that --full and --test leave."""
    if held_out and not FleetIdentity.read(fleet):
        raise MixresError(f"--held-out sends predictions alone, and {fleet} has no key for models. Give --fleet.")
    settings = StreamSettings.from_flags(window_seconds=window)
    stream_keys = {"window_seconds": window, "resolution": resolution and str(parse_resolution(resolution))}
    sources: dict[str, Source]
    if data is not None:
        options = ReadOptions(rate, time_column, time_unit, label_column, decimal, timezone, labels)
        recordings = Recordings(path=data, pattern=pattern, speed=speed, **asdict(options))
        stream, sources = emulator.share_recordings(
            recordings, settings, stream_name=stream, full=full, test=test, held_out=held_out, devices=devices
        )
    elif pattern or full or test or rate:
        raise MixresError("--pattern, --rate, --full and --test describe recordings. Name their folder with --data.")
    else:
        wearable = Synthetic(seconds=seconds, speed=speed, seed=seed)
        sources = {f"wearer-{number}": wearable for number in range(1, (devices or 4) + 1)}
    stop = stop_on_signals()
    reports = emulator.emulate(
        sources,
        stream_name=stream or "sensor",
        stream_keys=stream_keys | {"send_summaries": not held_out, "ring_max_bytes": parse_bytes(ring or "0")},
        device_keys={
            "broker": str(Broker.parse(broker)),
            "trusted_network": trusted_network,
            "batch_delay_seconds": batch_delay,
        },
        fleet=FleetIdentity.read(fleet),
        state=state,
        stop=stop,
    )
    _finish(reports, stop, as_json)


def _finish(reports: dict[str, service.Report], stop: threading.Event, as_json: bool) -> None:
    totals = {key: sum(asdict(report)[key] for report in reports.values()) for key in _TOTALS}
    problems = [problem for report in reports.values() for problem in report.problems]
    if as_json:
        print_json({"devices": len(reports), **totals, "problems": problems})
    else:
        print_table([key.replace("_", " ") for key in ("devices", *totals)], [[len(reports), *totals.values()]])
    if problems and not stop.is_set():
        raise unreadable_files(problems, others_done="" not in reports and totals["windows_sent"] > 0)
