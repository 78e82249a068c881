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
from mixres_ingest.store.snapshot import Snapshot, take_snapshot
from mixres_ingest.store.store import Store, quantised_rows
from mixres_shared.errors import MixresError
from mixres_shared.signal.quantisers.quantiser import Quantised
from mixres_shared.signal.resolution import parse_resolution
from mixres_shared.stream import Samples, Stream

WIDTH, HEIGHT = 900, 90
MOST_CHANNELS = 12
_NEAREST_TOTALS = 8
"""The window nearest to a time is sought in the files of this many rows of the store's totals."""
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
    snapshot = take_snapshot(store)
    place = _place(snapshot, query)
    is_of_recording = "device = $device AND stream = $stream AND recording = $recording"
    own = {name: place[name] for name in ("device", "stream", "recording")}
    snapshot.open_index(snapshot.sql.column(f"SELECT file FROM totals WHERE {is_of_recording}", **own))
    own["start"] = place["start"]
    rows = snapshot.sql.rows(f"FROM indexed WHERE {is_of_recording} AND start = $start ORDER BY rank", **own)
    neighbours = snapshot.sql.tuples(
        f"""
        SELECT max(start) FILTER (start < $start), min(start) FILTER (start > $start)
        FROM indexed WHERE {is_of_recording}
        """,
        **own,
    )[0]
    stream, copies, values = store.definitions()[rows[0]["definition"]], {}, {}
    for row in (each for each in rows if store.definitions()[each["definition"]].matches(stream)):
        (stored,) = store.summaries.take(row["file"], np.array([row["row"]]), ["wire_bytes", *Quantised._fields])
        resolution = parse_resolution(text := row["resolution"])
        copies[text] = stored["wire_bytes"][0].as_py()
        values[text] = resolution.decode(next(quantised_rows(stored)), resolution.shape(stream))
    waves = {place: each for place, each in enumerate(values.values()) if each.ndim == 2}
    return Shown(
        stream,
        rows[0],
        copies,
        [
            _lines(name, {place: each[at] for place, each in waves.items()})
            for at, name in enumerate(stream.channels[:MOST_CHANNELS])
            if waves
        ],
        [(text, _picture(each, stream)) for text, each in values.items() if each.ndim == 3],
        neighbours,
    )


def _place(snapshot: Snapshot, query: Mapping[str, str]) -> dict[str, Any]:
    """Return the index's row of the window that a query names."""
    values: dict[str, Any] = {name: query[name] for name in ("device", "stream") if query.get(name)}
    if "recording" in query:
        try:
            values |= {name: pa.scalar(int(query[name]), pa.int64()).as_py() for name in ("recording", "start")}
        except (KeyError, ValueError, OverflowError):
            raise MixresError("A window is known by two whole numbers: its recording and its start.") from None
    text = re.sub(r"(T[0-9:.]+)$", r"\1Z", query.get("time", ""))  # the form's field has no zone
    moment = {"moment": round(parse_moment(text).timestamp() * 1e6) if text else 2**62}
    of_totals = {name: each for name, each in values.items() if name != "start"}
    files = snapshot.sql.column(
        f"""
        SELECT file FROM totals WHERE copies > 0 {"".join(f"AND {name} = ${name} " for name in of_totals)}
        QUALIFY {"true OR" if "start" in values else ""}
            $nearest >= rank() OVER (
                ORDER BY first_us IS NULL, greatest(first_us - $moment, $moment - end_us, 0), end_sample DESC
            )
        """,
        nearest=_NEAREST_TOTALS,
        **of_totals,
        **moment,
    )
    snapshot.open_index(files)
    found = snapshot.sql.rows(
        f"""
        FROM indexed WHERE rank = 1 {"".join(f"AND {name} = ${name} " for name in values)}
        ORDER BY abs(epoch_us(time) - $moment), start DESC LIMIT 1
        """,
        **values,
        **moment,
    )
    if not found and "start" in values:
        raise MixresError("The store has no summary of that window. Its device may have sent a prediction alone.")
    if not found or (text and found[0]["time"] is None):
        raise MixresError(f"The store has no such window{' with a time' if found else ''}.")
    return found[0]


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
