"""`device predict`: a model's answer for each window of some recordings."""

import os
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from mixres_shared.errors import MixresError, unreadable_files
from mixres_shared.model import Model
from mixres_shared.recordings import ReadOptions
from mixres_shared.recordings.collection import Entry, find_recordings
from mixres_shared.recordings.table.rate import NoRate
from mixres_shared.windowing.capture import Capture, WarningLog, Windower, open_capture
from mixres_shared.windowing.settings import StreamSettings

_GROUP_WINDOWS = 32


@dataclass(frozen=True)
class Prediction:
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

    Files that cannot be read raise one MixresError, after the predictions of the others.
    """
    try:
        loaded = Model(Path(model).read_bytes())
    except MixresError as error:
        raise MixresError(f"{model}: {error}.") from None
    options = ReadOptions(rate_hz, time_column, time_unit, None, decimal)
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
                        edges = (window.origin.start, window.origin.start + window.origin.length)
                        yield Prediction(
                            entry.path,
                            round(edges[0] * period, 6),
                            round(edges[1] * period, 6),
                            *answer,
                            str(model.resolutions[0]),
                        )
            warnings.log(capture.recording)
        except MixresError as error:
            problems.append(str(error))
    if problems:
        raise unreadable_files(problems, others_done=len(problems) < len(entries))


def _open(entry: Entry, options: ReadOptions, model_rate_hz: float | None) -> Capture:
    try:
        return open_capture(entry, options)
    except NoRate:
        capture = open_capture(entry, replace(options, rate_hz=model_rate_hz))
        capture.recording.warnings.append(f"it gives no rate; took the model's, {model_rate_hz:g} Hz, or give --rate")
        return capture
