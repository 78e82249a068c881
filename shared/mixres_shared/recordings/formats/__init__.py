"""Tells a file's format from its content, and hands it to that format's reader."""

import math
import re
import stat
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from mixres_shared.errors import MixresError
from mixres_shared.recordings.decoding import GZIP_MAGIC, NotText, open_decoded
from mixres_shared.recordings.formats.audio import open_audio
from mixres_shared.recordings.formats.edge_impulse import open_edge_impulse
from mixres_shared.recordings.formats.image import open_image
from mixres_shared.recordings.formats.text import open_text
from mixres_shared.recordings.problems import blame
from mixres_shared.recordings.recording import Block, ReadOptions, Recording
from mixres_shared.recordings.table.cells import DECIMAL_MARKS
from mixres_shared.recordings.table.names import seconds_per
from mixres_shared.recordings.table.zones import find_zone
from mixres_shared.recordings.targets import parse_target

SUFFIXES = frozenset(
    {".wav", ".flac", ".ogg", ".oga", ".opus", ".mp3", ".aif", ".aiff", ".aifc", ".au", ".caf", ".w64", ".rf64"}
    | {".csv", ".tsv", ".txt", ".dat", ".gz", ".parquet", ".json"}
    | {".png", ".jpg", ".jpeg", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".pgm", ".ppm"}
)

_IMAGE = re.compile(
    rb"\x89PNG|\xff\xd8\xff|GIF8[79]a|BM.{4}\0{4}|II[*+]\0|MM\0[*+]|RIFF.{4}WEBP|P[1-6]\s+(#|\d+\s+\d+\s)", re.DOTALL
)
_AUDIO = re.compile(
    rb"(RIF[FX]|RF64).{4}WAVE|FORM.{4}(AIF|8SVX|16SV)|fLaC|OggS|ID3[\0-\4]|\.snd|caff\0|riff\.|NIST_1A", re.DOTALL
)
_JSON = re.compile(r'\A\ufeff?\s*(\{\s*["}]|\[\s*[\[{])|"payload"\s*:\s*\{')
_WORKBOOK_OR_ZIP = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")
_NO_OPTIONS = ReadOptions()


def open_recording(path: Path, options: ReadOptions = _NO_OPTIONS) -> Recording:
    """Read the head of a file. Bad input raises `MixresError`, here or later from `blocks()`."""
    check_options(options)
    with blame(path):
        return blamed(_open(path, options))


def blamed(recording: Recording) -> Recording:
    """The recording, with its name on whatever goes wrong in reading it."""

    def blocks() -> Iterator[Block]:
        with blame(recording.path):
            yield from recording.blocks()

    return replace(recording, blocks=blocks)


def check_options(options: ReadOptions) -> None:
    """Raise MixresError, naming the flag, if an option has a value that no file could use."""
    if options.rate_hz is not None and not 0 < options.rate_hz < math.inf:
        raise MixresError(f"--rate must be a positive number of Hz, not {options.rate_hz:g}")
    if options.time_unit is not None and seconds_per(options.time_unit) is None:
        raise MixresError(f"--time-unit must be s, ms, us, ns, min, h or d, not '{options.time_unit}'")
    if options.timezone is not None:
        find_zone(options.timezone)
    if options.decimal is not None and options.decimal not in DECIMAL_MARKS:
        raise MixresError(f"--decimal must be point or comma, not '{options.decimal}'")
    if options.target is not None and parse_target(options.target) and not options.labels:
        raise MixresError("--target names a column of the file of intervals, so give --labels too")


def _open(path: Path, options: ReadOptions) -> Recording:
    mode = path.stat().st_mode
    if stat.S_ISDIR(mode):
        raise MixresError("this is a folder, not a file")
    if not stat.S_ISREG(mode):
        raise MixresError("this is a pipe or a device; save its output to a file first")
    with path.open("rb") as file:
        start = file.read(4096)
    if not start:
        raise MixresError("the file is empty")
    if _AUDIO.match(start):
        return open_audio(path, options)
    if _IMAGE.match(start):
        return open_image(path)
    if start.startswith(_WORKBOOK_OR_ZIP):
        raise MixresError("this is a workbook or a zip archive; save the sheet as CSV, or unpack the archive")
    try:
        with open_decoded(path) as text:
            is_json = _JSON.search(text.read(4096))
    except NotText:
        if start.startswith(GZIP_MAGIC):
            raise
        if start.startswith(b"PAR1"):
            from mixres_shared.recordings.formats.parquet import open_parquet  # pyarrow takes 37 MB to load.

            return open_parquet(path, options)
        return open_audio(path, options)  # libsndfile knows more formats than are worth listing above.
    return open_edge_impulse(path, options) if is_json else open_text(path, options)
