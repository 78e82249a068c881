"""`device inspect`, which shows how a recording is read, with no agent or broker."""

import math
from collections import Counter, deque
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import asdict, replace
from datetime import UTC, datetime, timedelta
from itertools import chain, islice
from pathlib import Path
from typing import Annotated, NamedTuple

import numpy as np
import pyarrow as pa
from typer import Argument, Option

from mixres_shared import flags
from mixres_shared.amounts import exact_seconds
from mixres_shared.errors import MixresError
from mixres_shared.recordings.collection import Entry, find_recordings, split_by_subject
from mixres_shared.recordings.describe import Description, describe
from mixres_shared.recordings.named_time import spell_utc
from mixres_shared.signal.front_end import FrontEnd
from mixres_shared.signal.interpolation import resample
from mixres_shared.signal.resolution import FULL, Resolution, default_resolution, parse_resolution
from mixres_shared.stream import Stream, Window
from mixres_shared.terminal import print_json, print_table, printable
from mixres_shared.windowing.coverage import Coverage
from mixres_shared.windowing.settings import StreamSettings
from mixres_shared.windowing.windower import Capture, Windower, open_capture
from mixres_shared.wire.batch import BATCH_DELAY_SECONDS, BatchHeader, encode_batch, summary_rows

_MAX_VALUES = 5_000_000
_MAX_WINDOWS = 5000
_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)


class _Tried(NamedTuple):
    """The bytes of one batch at a resolution, and how far its summaries are from the signal."""

    size: int
    error: float
    unit: str
    """`%` for a waveform, or `dB` for bands."""


def inspect(
    file: Annotated[Path, Argument(help="A recording.", show_default=False)],
    reading: flags.ReadingFlags,
    pattern: flags.Pattern = None,
    plot: Annotated[
        Path | None, Option(metavar="FILE", help="Draw the signal with its gaps and labels, and each resolution.")
    ] = None,
    resolution: Annotated[list[str] | None, Option(metavar="R", help="A resolution to try; may be repeated.")] = None,
    window: flags.WindowSeconds = None,
    hop: flags.HopSeconds = None,
    as_json: flags.Json = False,
) -> None:
    """Show how a file is read and what would be left out, and with --plot or --resolution, what summaries keep."""
    settings, options = StreamSettings.from_flags(window_seconds=window, hop_seconds=hop), reading.read_options()
    chosen = [parse_resolution(text) for text in resolution or ()]
    if plot:
        from mixres_device.cli import plot as pictures  # matplotlib is slow to load, and large

        pictures.check_suffix(plot)
    entry, *others = split_by_subject(find_recordings(file, pattern) if file.is_file() else [Entry(file, {})], options)
    capture = open_capture(entry, options)
    if others:
        names = ", ".join(each.fields["subject"] for each in [entry, *others][:50])
        capture.recording.warnings.append(f"it has {len(others) + 1} subjects, and this is the first of them: {names}")
    try:
        stream = settings.stream_like(capture.recording)
    except MixresError as error:
        if plot or resolution or window or hop:
            raise
        found = describe(file, entry.options(options))
        _report(file, replace(found, warnings=(*found.warnings, str(error))), capture, None, as_json=as_json)
        return
    envelope = pictures.Envelope(stream) if plot and stream.rate_hz else None
    coverage = Coverage(capture, Windower(stream, settings), envelope.add if envelope else None)
    windows = _first_windows(coverage, stream)
    if resolution and not windows:
        raise MixresError(f"{file} has no window without a gap in it. Try a shorter --window.")
    chosen = chosen or (_one_of_each_method(stream) if plot and windows else [])
    chosen = [_fitted(each, windows, stream) if each.lacks_codebook else each for each in chosen]
    raw_bytes = 2 * len(stream.channels) * sum(each.origin.length for each in windows)
    tried = {each: _try(each, windows, stream) for each in chosen}
    if plot:
        batch = pictures.Batch(windows, raw_bytes, {each: own.size for each, own in tried.items()})
        pictures.draw(plot, printable(file.name), stream, batch, (envelope, coverage) if envelope else None)
    costs = {
        "bytes": {"raw": raw_bytes} | {str(each): own.size for each, own in tried.items()},
        "errors": {str(each): {"error": own.error, "unit": own.unit} for each, own in tried.items()},
    }
    _report(file, coverage.observer.description(), capture, coverage, costs if tried else None, as_json=as_json)
    if tried and not as_json:
        rows = [(str(each), own.size, f"{own.error:.1f} {own.unit}") for each, own in tried.items()]
        title = f"Its first windows ({len(windows):,}), as one batch:"
        print_table(("resolution", "bytes", "error"), [("raw", raw_bytes, ""), *rows], title=title)


def _first_windows(coverage: Coverage, stream: Stream) -> list[Window]:
    """Cut the whole file, and return as many of its first windows as a device would put in one batch."""
    values = len(stream.channels) * stream.shape[0]
    count = min(BATCH_DELAY_SECONDS / (stream.hop_seconds or 1), _MAX_VALUES / values, _MAX_WINDOWS)
    windows = chain.from_iterable(coverage.windows())
    first = list(islice(windows, max(1, round(count))))
    deque(windows, maxlen=0)
    return first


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


def _fitted(resolution: Resolution, windows: list[Window], stream: Stream) -> Resolution:
    resolution.shape(stream)  # raises if it does not suit the stream
    return resolution.fitted_to(np.stack([resolution.method.reduce(each.samples, stream) for each in windows]))


def _try(resolution: Resolution, windows: list[Window], stream: Stream) -> _Tried:
    """Summarise windows as a device would, and measure the error of the channel that comes out worst.

    For a waveform that is the RMS error as a share of the RMS deviation from each window's mean. For bands it is the
    RMS error of the spectrum that a model reads.
    """
    resolution.shape(stream)  # raises if it does not suit the stream
    summaries = resolution.summarise(windows, stream)
    header = BatchHeader(table="summaries", epoch="0" * 16, number=0, stream=stream)
    size = len(encode_batch(header, pa.table(summary_rows(summaries)), packs=True))
    front_end = FrontEnd.of(stream, resolution.method.views(stream)[0])
    errors, variances = np.zeros((2, len(stream.channels)))
    for window, summary in zip(windows, summaries, strict=True):
        exact = front_end(window.samples, FULL.method) if front_end.spectrum else window.samples
        restored = resample(summary.resolution.method.spread(summary.values(stream), stream), front_end.shape)
        errors += np.square(restored - exact).reshape(len(exact), -1).mean(axis=1) / len(windows)
        flat = exact.reshape(len(exact), -1)
        variances += (flat - flat[:, :1]).var(axis=1) / len(windows)  # exactly 0 for a constant
    if front_end.spectrum:
        return _Tried(size, round(math.sqrt(errors.max()), 2), "dB")
    varies = variances > 0
    return _Tried(size, round(100 * math.sqrt((errors[varies] / variances[varies]).max(initial=0)), 2), "%")


def _report(
    file: Path,
    found: Description,
    capture: Capture,
    coverage: Coverage | None,
    costs: Mapping[str, object] | None = None,
    *,
    as_json: bool,
) -> None:
    """Print how the file was read. Without `coverage`, it could not be cut into windows."""
    start_us, unmatched = capture.time_us_at(0), coverage.unmatched() if coverage else []
    start = None if start_us is None else _EPOCH + timedelta(microseconds=start_us)
    count, seconds = (coverage.count, coverage.seconds) if coverage else (0, 0.0)
    left_out, in_gaps = (coverage.seconds_left_out, coverage.seconds_in_gaps) if coverage else ({}, 0.0)
    if as_json:
        cut = {"windows": count, "seconds_in_windows": round(seconds, 6), "seconds_left_out": left_out}
        missed = {"seconds_in_gaps": in_gaps, "unmatched_labels": list(map(asdict, unmatched))}
        print_json(asdict(found) | {"start": start and start.isoformat()} | cut | missed | dict(costs or {}))
        return
    _print_channels(file, found)
    lines = []
    if found.rate_hz:
        lines += [f"Start: {spell_utc(start.timestamp()) if start else 'unknown, so its windows have no time'}"]
        lines += [f"Windows: {count:,}, which hold {exact_seconds(seconds)}"]
    lines += [f"Left out: {exact_seconds(each)}, {cause}" for cause, each in left_out.items()]
    lines += [f"Gaps: {exact_seconds(in_gaps)} without samples"] if in_gaps else []
    for reason, labels_count in Counter(each.reason for each in unmatched).items():
        first = next(each for each in unmatched if each.reason == reason)
        more = f", and {labels_count - 1:,} more" * (labels_count > 1)
        lines += [f"Label without a window: {first.label!r} at {exact_seconds(first.start)}{more}: {reason}"]
    for line in (*lines, *(f"Warning: {warning}" for warning in found.warnings)):
        print(printable(line))


def _print_channels(file: Path, found: Description) -> None:
    size = f"{found.samples:,} pixels"
    if found.rate_hz:
        size = f"{found.samples:,} samples at {found.rate_hz:g} Hz ({found.samples / found.rate_hz:,.1f} s)"
    firsts = ("missing" if value is None else f"{value:g}" for value in found.first)
    rows = zip(found.channels, found.units, firsts, strict=True)
    print_table(("channel", "unit", "first"), rows, title=f"{file}: {found.kind}, {size}")
