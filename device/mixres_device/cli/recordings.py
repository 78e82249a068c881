"""The commands that work on recordings, with no agent or broker: `device inspect` and `device predict`."""

import json
from contextlib import suppress
from dataclasses import asdict
from itertools import chain, groupby, islice
from pathlib import Path
from typing import Annotated

import pyarrow as pa
from typer import Argument, Option

from mixres_device.inference import offline
from mixres_shared import flags
from mixres_shared.errors import MixresError
from mixres_shared.recordings import Recording, open_recording
from mixres_shared.recordings.describe import Description, describe
from mixres_shared.signal.resolution import Resolution, default_resolution, parse_resolution
from mixres_shared.stream import Stream, Window
from mixres_shared.terminal import print_json, print_table, printable
from mixres_shared.windowing.settings import StreamSettings
from mixres_shared.windowing.windower import Capture, Windower
from mixres_shared.wire.batch import BATCH_DELAY_SECONDS, BatchHeader, encode_batch, summary_rows

_MAX_VALUES = 5_000_000
_MAX_WINDOWS = 5000


def inspect(
    file: Annotated[Path, Argument(help="A recording.", show_default=False)],
    reading: flags.LabelledTableFlags,
    plot: Annotated[Path | None, Option(metavar="FILE", help="Draw the signal beside each resolution.")] = None,
    resolution: Annotated[list[str] | None, Option(metavar="R", help="A resolution to try; may be repeated.")] = None,
    window: flags.WindowSeconds = None,
    as_json: flags.Json = False,
) -> None:
    """Show how a file is read, and with --plot or --resolution, what sending it would take."""
    found, costs = describe(file, reading.read_options()), {}
    if plot or resolution:
        settings = StreamSettings.from_flags(window_seconds=window)
        stream, windows = _first_windows(open_recording(file, reading.read_options()), settings)
        chosen = [parse_resolution(text) for text in resolution] if resolution else _one_of_each_method(stream)
        raw_bytes = 2 * len(stream.channels) * sum(each.origin.length for each in windows)
        batch_bytes = {each: _batch_bytes(windows, stream, each) for each in chosen}
        costs = {"raw": raw_bytes} | {str(each): size for each, size in batch_bytes.items()}
        if plot:
            from mixres_device.cli.plot import plot_resolutions  # matplotlib is slow to load, and large

            plot_resolutions(plot, printable(file.name), stream, windows, raw_bytes, batch_bytes)
    if as_json:
        print_json(asdict(found) | ({"bytes": costs} if costs else {}))
        return
    _print_description(file, found)
    if costs:
        title = f"Its first windows ({len(windows):,}), as one batch:"
        print_table(("resolution", "bytes"), costs.items(), title=title)


def _first_windows(recording: Recording, settings: StreamSettings) -> tuple[Stream, list[Window]]:
    """Return a recording's stream, and as many of its first windows as a device would put in one batch."""
    stream = settings.stream_like(recording)
    values = len(stream.channels) * stream.shape[0]
    count = min(BATCH_DELAY_SECONDS / (stream.window_seconds or 1), _MAX_VALUES / values, _MAX_WINDOWS)
    groups = Windower(stream, settings).windows(Capture(recording, 0))
    if not (windows := list(islice(chain.from_iterable(groups), max(1, round(count))))):
        raise MixresError(f"{recording.path} has no window without a gap in it. Try a shorter --window.")
    return stream, windows


def _one_of_each_method(stream: Stream) -> list[Resolution]:
    """Return a typical resolution of each method that suits the stream, and then the stream's default."""
    quarter = f"lowpass:{max(0.001, (stream.rate_hz or max(stream.shape)) / 4):.3f}"
    others = ("pool:rms/64", "bands:16x16") if stream.kind == "audio" else ("pool:mean/8", "bands:8x4")
    suited = []
    for resolution in (*map(parse_resolution, ("full", "wavelet:db2/2", quarter, *others)), default_resolution(stream)):
        with suppress(MixresError):
            resolution.shape(stream)
            suited.append(resolution)
    return suited


def _batch_bytes(windows: list[Window], stream: Stream, resolution: Resolution) -> int:
    """Return the size of one Parquet batch that holds the windows' summaries."""
    resolution.shape(stream)  # raises if it does not suit the stream
    header = BatchHeader(table="summaries", epoch="0" * 16, number=0, stream=stream)
    return len(encode_batch(header, pa.table(summary_rows(resolution.summarise(windows, stream)))))


def _print_description(file: Path, found: Description) -> None:
    size = f"{found.samples:,} pixels"
    if found.rate_hz:
        size = f"{found.samples:,} samples at {found.rate_hz:g} Hz ({found.samples / found.rate_hz:,.1f} s)"
    firsts = ("missing" if value is None else f"{value:g}" for value in found.first)
    rows = zip(found.channels, found.units, firsts, strict=True)
    print_table(("channel", "unit", "first"), rows, title=f"{file}: {found.kind}, {size}")
    for warning in found.warnings:
        print(printable(f"Warning: {warning}"))


def predict(
    model: Annotated[Path, Argument(help="An ONNX file that `trainer fit` wrote.", show_default=False)],
    path: Annotated[Path, Argument(help="A recording or a folder of them.", show_default=False)],
    reading: flags.TableFlags,
    as_json: flags.Json = False,
) -> None:
    """Classify each window of some recordings."""
    predictions = offline.predict(model, path, **asdict(reading))
    if not as_json:
        for file, own in groupby(predictions, lambda each: each.path):
            print(printable(str(file)))
            for each in own:
                print(printable(f"{each.start_seconds:10.2f} s  {each.confidence:4.0%}  {each.label}"))
        return
    # The document is written as the predictions come, and is closed even if a file then fails.
    print('{"predictions": [', end="")
    try:
        for number, each in enumerate(predictions):
            print(", " * (number > 0) + json.dumps(asdict(each), default=str), end="")
    finally:
        print("]}")
