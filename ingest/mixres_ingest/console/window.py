"""Finding one window in the store, and drawing it at each resolution that there is of it."""

import base64
import io
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
from PIL import Image

from mixres_ingest.datasets.selection import parse_moment
from mixres_ingest.store.store import Store
from mixres_ingest.store.timelines import Timelines
from mixres_shared.errors import MixresError
from mixres_shared.signal.quantisers.quantiser import Quantised
from mixres_shared.signal.resolution import parse_resolution
from mixres_shared.stream import Samples, Stream

WIDTH, HEIGHT = 900, 90
MOST_CHANNELS = 12
_ALL = ["device", "definition", "subject", "label", "time", "recording", "start", "length", "resolution", "wire_bytes"]
_LISTS = ["shape", "steps", "offsets", "codes"]
_HEAT = np.array([[13, 8, 135], [156, 23, 158], [237, 121, 83], [240, 249, 33]])


@dataclass(frozen=True)
class Shown:
    """One window, ready to be drawn at each resolution that the store has of it."""

    stream: Stream
    row: dict[str, Any]
    copies: dict[str, int]
    """Wire bytes by resolution, the finest first."""
    lines: list[dict[str, Any]]
    """For each channel: its range, and for each waveform its place among `copies` and its SVG points."""
    pictures: list[tuple[str, str]]
    neighbours: tuple[int | None, int | None]


def show_window(store: Store, query: Mapping[str, str]) -> Shown:
    """Find and draw the window that a page's query names.

    That is the one with the given `recording` and `start`, or else the `device`'s nearest to a `time`, or its latest.
    """
    where: dict[str, list[Any]] = {name: [query[name]] for name in ("device", "stream") if query.get(name)}
    recording, start = _place(store, where, query)
    starts, rows = set(), []
    for piece in store.summaries.scan([*_ALL, *_LISTS], where | {"recording": [recording]}):
        own = piece["start"].to_numpy()
        starts |= {*np.sort(own[own < start])[-1:].tolist(), *np.sort(own[own > start])[:1].tolist()}
        rows += [piece.filter(own == start)] if (own == start).any() else []
    if not rows:
        raise MixresError("The store has no summary of that window. Its device may have sent a prediction alone.")
    found = pa.concat_tables(rows)
    stream, timelines = Stream.model_validate_json(found["definition"][-1].as_py()), Timelines(store.labels)
    found = found.set_column(_ALL.index("subject"), "subject", timelines.subjects(found))
    found = found.set_column(_ALL.index("label"), "label", timelines.labels(found, stream.name, stream.rate_hz))
    copies = {
        row["resolution"]: row for row in found.to_pylist() if row["definition"] == found["definition"][-1].as_py()
    }
    copies = dict(sorted(copies.items(), key=lambda pair: parse_resolution(pair[0]).fineness(stream), reverse=True))
    values = {text: _values(row) for text, row in copies.items()}
    waves = {place: each for place, each in enumerate(values.values()) if each.ndim == 2}
    return Shown(
        stream,
        next(iter(copies.values())),
        {text: row["wire_bytes"] for text, row in copies.items()},
        [
            _lines(name, {place: each[at] for place, each in waves.items()})
            for at, name in enumerate(stream.channels[:MOST_CHANNELS])
            if waves
        ],
        [(text, _picture(each, stream)) for text, each in values.items() if each.ndim == 3],
        (
            max((each for each in starts if each < start), default=None),
            min((each for each in starts if each > start), default=None),
        ),
    )


def _place(store: Store, where: dict[str, list[Any]], query: Mapping[str, str]) -> tuple[int, int]:
    if "recording" in query:
        try:
            return pa.scalar(int(query["recording"]), pa.int64()).as_py(), pa.scalar(
                int(query["start"]), pa.int64()
            ).as_py()
        except (KeyError, ValueError, OverflowError):
            raise MixresError("A window is known by two whole numbers: its recording and its start.") from None
    text = re.sub(r"(T[0-9:.]+)$", r"\1Z", query.get("time", ""))  # the form's field has no zone
    moment = parse_moment(text).value if text else None
    best: tuple[float, int, int] | None = None
    for rows in store.summaries.scan(["recording", "start", "time"], where):
        if moment is None:
            distance, at = 0.0, len(rows) - 1
        else:
            distances = np.abs(
                rows["time"].cast(pa.int64()).cast(pa.float64(), safe=False).fill_null(np.inf).to_numpy() - moment
            )
            distance, at = float(distances.min()), int(distances.argmin())
        if best is None or distance <= best[0]:
            best = (distance, rows["recording"][at].as_py(), rows["start"][at].as_py())
    if best is None or best[0] == np.inf:
        raise MixresError(f"The store has no such window{' with a time' if best else ''}.")
    return best[1:]


def _values(row: dict[str, Any]) -> Samples:
    quantised = Quantised(np.array(row["steps"]), np.array(row["offsets"]), np.array(row["codes"], np.int32))
    return parse_resolution(row["resolution"]).decode(quantised, row["shape"][1:])


def _lines(name: str, waves: dict[int, Samples]) -> dict[str, Any]:
    low, high = min(each.min() for each in waves.values()), max(each.max() for each in waves.values())
    traces = []
    for place, wave in waves.items():
        across = (np.arange(len(wave)) + 0.5) / len(wave) * WIDTH
        if len(wave) > 2 * WIDTH:  # each column of the plot keeps its extremes
            firsts = np.linspace(0, len(wave), WIDTH, endpoint=False).astype(int)
            wave = np.c_[np.minimum.reduceat(wave, firsts), np.maximum.reduceat(wave, firsts)].ravel()
            across = across[firsts].repeat(2)
        down = HEIGHT * (0.95 - 0.9 * (wave - low) / (high - low)) if high > low else np.full(len(wave), HEIGHT / 2)
        if len(wave) == 1:
            across, down = np.array([0, WIDTH]), down.repeat(2)
        traces.append((place, " ".join(f"{x:.1f},{y:.1f}" for x, y in zip(across, down, strict=True))))
    return {"name": name, "low": f"{low:.4g}", "high": f"{high:.4g}", "traces": traces}


def _picture(values: Samples, stream: Stream) -> str:
    if stream.kind == "image":
        pixels = 255 * np.broadcast_to(values if len(values) == 3 else values[0], (3, *values.shape[1:])).transpose(
            1, 2, 0
        )
    else:  # low bands at the bottom, and the channels one under another
        heat = np.vstack(list(values[:MOST_CHANNELS, ::-1]))
        heat = (heat - heat.min()) / (np.ptp(heat) or 1)
        pixels = np.stack([np.interp(heat, np.linspace(0, 1, len(_HEAT)), part) for part in _HEAT.T], axis=-1)
    Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).save(file := io.BytesIO(), "PNG")
    return f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"
