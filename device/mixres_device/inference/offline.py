"""Classifying recordings in files, with no agent. This is `device predict`."""

import os
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from mixres_shared.errors import MixresError, unreadable_files
from mixres_shared.model import Model
from mixres_shared.recordings import ReadOptions, open_recording
from mixres_shared.recordings.collection import Entry, find_recordings
from mixres_shared.recordings.table.rate import NoRate
from mixres_shared.windowing.settings import StreamSettings
from mixres_shared.windowing.windower import Capture, WarningLog, Windower

_GROUP_WINDOWS = 32


@dataclass(frozen=True)
class Prediction:
    """A model's answer for one window of a file. Seconds count from the file's start, and confidence is 0 to 1."""

    path: Path
    start_seconds: float
    end_seconds: float
    label: str
    confidence: float
    resolution: str


def predict(
    model: str | os.PathLike[str],
    path: str | os.PathLike[str],
    *,
    rate_hz: float | None = None,
    time_column: str | None = None,
    time_unit: str | None = None,
    decimal: str | None = None,
) -> Iterator[Prediction]:
    """Classify each window of a recording, or of a folder of them, with an ONNX file that `trainer fit` wrote.

    The keywords settle how a table is read, as the flags of `device predict` do. Files that cannot be read raise one
    MixresError, after the predictions of the others.

    >>> import mixres_device
    >>> for each in mixres_device.predict("model.onnx", "wrist.csv", rate_hz=50):
    ...     print(each.start_seconds, each.end_seconds, each.label)
    0.0 2.56 sitting
    2.56 5.12 walking
    """
    try:
        loaded = Model(Path(model).read_bytes())
    except MixresError as error:
        raise MixresError(f"{model}: {error}.") from None
    options = ReadOptions(rate_hz=rate_hz, time_column=time_column, time_unit=time_unit, decimal=decimal)
    return _predictions(loaded, find_recordings(Path(path), None), options)


def _predictions(model: Model, entries: list[Entry], options: ReadOptions) -> Iterator[Prediction]:
    windower, warnings = Windower(model.stream, StreamSettings()), WarningLog()
    period = 1 / model.stream.rate_hz if model.stream.rate_hz else 0.0
    problems = []
    for entry in entries:
        try:
            capture = _open(entry, options, model.stream.rate_hz)
            for group in windower.windows(capture):
                for start in range(0, len(group), _GROUP_WINDOWS):
                    windows = group[start : start + _GROUP_WINDOWS]
                    for window, answer in zip(windows, model.classify(windows), strict=True):
                        first, end = window.origin.start, window.origin.start + window.origin.length
                        seconds = round(first * period, 6), round(end * period, 6)
                        yield Prediction(entry.path, *seconds, *answer, str(model.resolutions[0]))
            warnings.log(capture.recording)
        except MixresError as error:
            problems.append(str(error))
    if problems:
        raise unreadable_files(problems, others_done=len(problems) < len(entries))


def _open(entry: Entry, options: ReadOptions, model_rate_hz: float | None) -> Capture:
    """Open a file, taking the model's rate for a table that gives none."""
    try:
        return Capture(open_recording(entry.path, options), 0)
    except NoRate:
        capture = Capture(open_recording(entry.path, replace(options, rate_hz=model_rate_hz)), 0)
        capture.recording.warnings.append(f"it gives no rate; took the model's, {model_rate_hz:g} Hz, or give --rate")
        return capture
