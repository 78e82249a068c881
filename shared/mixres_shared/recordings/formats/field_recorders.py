"""What wildlife recorders add to a sound file: AudioMoth's comment and its marks of silence, and GUANO's fields."""

import re
from collections.abc import Iterator
from contextlib import suppress
from datetime import datetime
from typing import BinaryIO

import numpy as np

from mixres_shared.errors import MixresError
from mixres_shared.recordings.formats.wav import Wav
from mixres_shared.recordings.problems import quote, warn
from mixres_shared.recordings.recording import Block
from mixres_shared.recordings.table.cells import parse_number
from mixres_shared.recordings.table.zones import find_zone

_RECORDED_AT = re.compile(r"Recorded at (\d\d:\d\d:\d\d(?:\.\d+)?) (\d\d)/(\d\d)/(\d{4})(?: \((UTC[-+:\d]*)\))?")
_TIMESTAMP = re.compile(r"(\d{4}-?\d\d-?\d\d[T ]\d\d:?\d\d(?::?\d\d(?:[.,]\d+)?)?) ?(Z|[-+][\d:]+)?")
_ULTRASOUND_HZ = 192_000
_MARK_BYTES = 512
_MARK = re.compile(rb"(?:\x01\0|\xff\xff){32}\0{448}")
"""In a triggered file, 32 samples of ±1 spell, lowest bit first, how many blocks of `_MARK_BYTES` were not kept."""
_PIECE_BYTES = 1 << 17


def guano_fields(chunk: bytes) -> dict[str, str]:
    """Return the fields of a GUANO chunk, which has a `key: value` on each line."""
    lines = (line.partition(":") for line in chunk.decode(errors="replace").splitlines())
    return {key.strip(): value.strip(" \t\0") for key, _, value in lines}


def stated_start(comment: str, guano: dict[str, str], warnings: list[str]) -> datetime | None:
    """Return the start in AudioMoth's comment, which has the day first, or else in GUANO. It may lack a zone."""
    if said := _RECORDED_AT.search(comment):
        text, local, zone = said[0], f"{said[4]}-{said[3]}-{said[2]}T{said[1]}", said[5]
    elif text := guano.get("Timestamp", ""):
        local, zone = stamp.groups() if (stamp := _TIMESTAMP.fullmatch(text)) else ("", None)
    else:
        return None
    with suppress(ValueError, MixresError):
        return datetime.fromisoformat(local).replace(tzinfo=find_zone(zone) if zone else None)
    warnings.append(f"its start, {quote(text)}, is not a date and a time, so its windows have no time")
    return None


def true_rate(header_hz: float, guano: dict[str, str], warnings: list[str]) -> float:
    """Return the rate at which the sound was recorded. A bat detector may slow it by GUANO's factor `TE`."""
    factor, stated_hz = (parse_number(guano.get(key, "")) or 0 for key in ("TE", "Samplerate"))
    if 1 < factor <= 1000 and not (stated_hz == header_hz >= _ULTRASOUND_HZ):
        rate_hz = stated_hz if abs(stated_hz - header_hz * factor) <= factor else header_hz * factor
        warnings.append(f"it is time-expanded {factor:g} times; read it at its true rate, {rate_hz:g} Hz")
        return rate_hz
    if stated_hz > 0 and stated_hz != header_hz:
        warnings.append(f"its GUANO says {stated_hz:g} Hz, but no time expansion; used the header's {header_hz:g} Hz")
    return header_hz


def triggered_blocks(file: BinaryIO, wav: Wav, warnings: list[str]) -> Iterator[Block]:
    """Yield an AudioMoth's 16-bit samples, with a gap for each silence that its trigger left out."""
    at, end, skipped = file.seek(wav.start), wav.start + wav.size, 0
    # Marks lie at multiples of their size from the file's start, and so do the ends of these pieces.
    while piece := file.read(min(_PIECE_BYTES - at % _MARK_BYTES, end - at)):
        done = 0
        for mark in [*(each for each in _MARK.finditer(piece) if (at + each.start()) % 2 == 0), None]:
            if count := ((mark.start() if mark else len(piece)) - done) // 2:
                yield Block(np.frombuffer(piece, "<i2", count, done)[None] / 32768, skipped=skipped)
                skipped = 0
            if mark:
                warn(warnings, "it is a triggered recording; the silences that it left out are gaps")
                blocks = sum(1 << bit for bit in range(32) if mark[0][2 * bit] == 1)
                skipped, done = skipped + blocks * _MARK_BYTES // 2, mark.end()
        at += len(piece)
