"""A WFDB record's annotations, in the MIT format of annot(5) in the WFDB Applications Guide.

The file is a series of 16-bit words. Each has a code in its high 6 bits, and in its low 10 the samples since the last
annotation. The highest codes instead add something to the annotation before or after them.
"""

import re
import struct
from dataclasses import dataclass
from pathlib import Path

from mixres_shared.errors import MixresError
from mixres_shared.recordings.recording import Mark

BEAT, RHYTHM, NOTE = "beat", "rhythm", "note"
"""The targets of beats, of the spans in which a rhythm holds, and of all other annotations."""
MAX_BYTES = 1 << 24
_SYMBOLS = ' NLRaVFJASEj/Q~ | sT*D"=pB^t+u?![]en@xf()r'
"""The symbol of each code, with a space where a code has none."""
_BEATS = frozenset("NLRBAaJSVrFejnE/fQ?")
_SKIP, _TEXT = 59, 63


@dataclass(slots=True)
class _Annotation:
    sample: int
    symbol: str
    text: str = ""


def read_marks(path: Path, frame_rate_hz: float, frames: int) -> list[Mark]:
    """Return each beat as a point, each rhythm as a span that lasts until the next, and the rest as notes."""
    annotations, rate_hz = _parse(path), frame_rate_hz
    marks, rhythm_end = [], frames / frame_rate_hz
    for each in annotations[:3]:
        if stated := re.fullmatch(r"## time resolution: ([1-9][\d.]*)", each.text):
            rate_hz = float(stated[1])
    for each in reversed(annotations):
        at = each.sample / rate_hz
        if each.symbol in _BEATS:
            marks.append(Mark(BEAT, at, at, each.symbol))
        elif each.symbol == "+" and each.text.startswith("("):
            if at < rhythm_end:
                marks.append(Mark(RHYTHM, at, rhythm_end, each.text[1:]))
                rhythm_end = at
        elif not each.text.startswith("## "):
            marks.append(Mark(NOTE, at, at, each.text or each.symbol))
    return marks[::-1]


def _parse(path: Path) -> list[_Annotation]:
    if path.stat().st_size > MAX_BYTES:
        raise MixresError(f"{path.name} is larger than the limit of {MAX_BYTES:,} bytes")
    content, annotations = path.read_bytes(), list[_Annotation]()
    at = sample = 0
    try:
        while at < len(content) and (word := struct.unpack_from("<H", content, at)[0]):
            (code, number), at = divmod(word, 1024), at + 2
            if code == _SKIP:
                high, low = struct.unpack_from("<hH", content, at)
                sample, at = sample + (high << 16 | low), at + 4
            elif code == _TEXT:
                (text,) = struct.unpack_from(f"{number}s", content, at)
                annotations[-1].text = text.partition(b"\0")[0].decode(errors="replace").strip()
                at += number + number % 2
            elif code < _SKIP:
                sample += number
                if code:
                    annotations.append(_Annotation(sample, _SYMBOLS[code : code + 1].strip() or f"code {code}"))
    except (struct.error, IndexError):
        raise MixresError(f"{path.name} is cut short, or does not hold WFDB annotations") from None
    return annotations
