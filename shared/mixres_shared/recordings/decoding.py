"""From bytes to lines of text: gzip, encodings and line ends."""

import codecs
import gzip
import io
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from mixres_shared.errors import MixresError
from mixres_shared.recordings.problems import warn

GZIP_MAGIC = b"\x1f\x8b"
MAX_LINE_CHARS = 1 << 17
CONTROL_CHARS = re.compile(r"[\x01-\x08\x0e-\x19\x1c-\x1f]")

_FIRST_RUN_CHARS = 1 << 13  # Small, because opening a file parses its first run.
_BOMS = (
    (codecs.BOM_UTF32_LE, "utf-32"),  # Before UTF-16's, which it starts with.
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
# Bytes that are not UTF-8 arrive as lone surrogates; this reads each as Windows would.
_WINDOWS_1252 = {0xDC00 + byte: bytes([byte]).decode("cp1252", "replace") for byte in range(0x80, 0x100)}
_NOT_UTF_8 = re.compile("[\udc80-\udcff]")
COLOUR_CODE_OR_BOM = re.compile("\x1b\\[[0-9;]*m|\ufeff")
_OPEN_QUOTE = re.compile(r'(^|[,;\t|])"[^"]*$')


def is_binary(start: bytes) -> bool:
    """Whether a file's first bytes cannot be text. NULs do not count: loggers pad text with them."""
    text = start.decode(_encoding(start), "replace")
    return len(CONTROL_CHARS.findall(text)) > len(text.replace("\0", "")) / 100


def _encoding(start: bytes) -> str:
    for bom, encoding in _BOMS:
        if start.startswith(bom):
            return encoding
    even, odd = start[0::2].count(0), start[1::2].count(0)
    if abs(even - odd) > len(start) / 3:  # Digits in UTF-16 have a NUL in every other byte.
        return "utf-16-be" if even > odd else "utf-16-le"
    return "utf-8-sig"


@contextmanager
def open_decoded(path: Path) -> Iterator[io.TextIOWrapper]:
    """The file as text, unzipped if need be, with every kind of line end as a line feed."""
    with path.open("rb") as file:
        zipped = file.read(2) == GZIP_MAGIC
    with gzip.open(path) if zipped else path.open("rb") as stream:
        start = stream.read(4096)
        if is_binary(start):
            raise MixresError("what is gzipped is not text; unpack it first" if zipped else "this is not text")
        stream.seek(0)
        encoding = _encoding(start)
        errors = "surrogateescape" if encoding == "utf-8-sig" else "replace"
        with io.TextIOWrapper(stream, encoding, errors) as text:
            yield text


def read_lines(path: Path, warnings: list[str]) -> Iterator[list[str]]:
    """Every line, without its end, in runs of bounded size."""
    with open_decoded(path) as file:
        count = 0
        while text := file.read(MAX_LINE_CHARS if count else _FIRST_RUN_CHARS):
            text += file.readline(MAX_LINE_CHARS + 1)
            if not text.isascii() and _NOT_UTF_8.search(text):
                warn(warnings, "the text is not UTF-8; read it as Windows-1252")
                text = text.translate(_WINDOWS_1252)
            lines = text.removesuffix("\n").split("\n")
            count += len(lines)
            if len(lines[-1]) > MAX_LINE_CHARS:
                raise MixresError(f"line {count} is longer than the limit of {MAX_LINE_CHARS:,} characters")
            if "\x1b" in text or "\ufeff" in text:
                lines = [COLOUR_CODE_OR_BOM.sub("", line) for line in lines]
            if '"' in text:
                _join_quoted(lines)
            yield lines


def _join_quoted(lines: list[str]) -> None:
    """Mend cells that hold a line break. Blank lines take the pieces' places, so line numbers stay true."""
    odd = [index for index, line in enumerate(lines) if line.count('"') % 2]
    for first, last in zip(odd[::2], odd[1::2], strict=False):
        if last - first <= 3 and _OPEN_QUOTE.search(lines[first]):
            lines[first : last + 1] = [" ".join(lines[first : last + 1])] + [""] * (last - first)
