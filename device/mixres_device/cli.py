"""The `device` command."""

from dataclasses import asdict
from pathlib import Path
from typing import Annotated

from typer import Option

from mixres_device import agent, emulator
from mixres_device.sources.recordings import Recordings
from mixres_device.sources.source import Source
from mixres_device.sources.synthetic import Synthetic
from mixres_shared import flags
from mixres_shared.command_line import new_app, print_json, print_table, stop_on_signals
from mixres_shared.errors import MixresError, unreadable_files
from mixres_shared.mqtt import DEFAULT_BROKER, Broker
from mixres_shared.recordings import ReadOptions
from mixres_shared.signal.resolution import parse_resolution
from mixres_shared.stream_settings import StreamSettings
from mixres_shared.wire.signed import FleetIdentity

app = new_app("Summarise a device's streams, send them to ingest, and run the models that come back.")

ConfigFile = Annotated[Path, Option("--config", metavar="FILE", help="The device's config.")]
DEFAULT_CONFIG = Path("device.toml")
_TOTALS = ("windows_sent", "predictions_sent", "raw_bytes", "wire_bytes", "still_spooled")


@app.command()
def run(config: ConfigFile = DEFAULT_CONFIG, as_json: flags.Json = False) -> None:
    """Run the agent until its sources end or it is stopped."""
    _finish({"": agent.run(config, stop=stop_on_signals())}, as_json)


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
    broker: Annotated[str, Option(metavar="URL", help="The broker that `ingest serve` uses.")] = DEFAULT_BROKER,
    state: Annotated[Path | None, Option(metavar="DIR", help="Keep the devices' spools and models here.")] = None,
    stream: flags.StreamName = None,
    time_column: flags.TimeColumn = None,
    time_unit: flags.TimeUnit = None,
    label_column: flags.LabelColumn = None,
    decimal: flags.Decimal = None,
    seed: flags.Seed = 0,
    fleet: flags.FleetFolder = flags.DEFAULT_FLEET,
    as_json: flags.Json = False,
) -> None:
    """Run many devices in one process. They send the recordings that --full and --test leave."""
    settings = StreamSettings.from_flags(window_seconds=window)
    stream_keys = {"window_seconds": window, "resolution": resolution and str(parse_resolution(resolution))}
    sources: dict[str, Source]
    if data is not None:
        options = ReadOptions(rate, time_column, time_unit, label_column, decimal)
        recordings = Recordings(path=data, pattern=pattern, speed=speed, **asdict(options))
        stream, sources = emulator.share_recordings(
            recordings, settings, stream_name=stream, full=full, test=test, held_out=held_out, devices=devices
        )
    elif pattern or full or test or rate:
        raise MixresError("--pattern, --rate, --full and --test describe recordings. Name their folder with --data.")
    else:
        wearable = Synthetic(seconds=seconds, speed=speed, seed=seed)
        sources = {f"wearer-{number}": wearable for number in range(1, (devices or 4) + 1)}
    reports = emulator.emulate(
        sources,
        stream_name=stream or "sensor",
        stream_keys=stream_keys | {"send_summaries": not held_out},
        device_keys={"broker": str(Broker.parse(broker)), "batch_delay_seconds": batch_delay},
        fleet=FleetIdentity.read(fleet),
        state=state,
        stop=stop_on_signals(),
    )
    _finish(reports, as_json)


def _finish(reports: dict[str, agent.Report], as_json: bool) -> None:
    totals = {key: sum(asdict(report)[key] for report in reports.values()) for key in _TOTALS}
    problems = [problem for report in reports.values() for problem in report.problems]
    if as_json:
        print_json({"devices": len(reports), **totals, "problems": problems})
    else:
        print_table([key.replace("_", " ") for key in ("devices", *totals)], [[len(reports), *totals.values()]])
    if problems:
        raise unreadable_files(problems, others_done=totals["windows_sent"] > 0)
