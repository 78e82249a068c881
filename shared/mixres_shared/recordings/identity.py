"""A file's recording id, which it keeps when it grows.

The id is the first 64 bits of the file's SHA-256 when it was first seen. The caller remembers a `Sighted` for each
version of a file. A later file of the same name and subject, whose content begins with all of that version's, has the
same id. If a subject column splits a file, its first subject has the file's id, and each other one has an id that is
derived from the file and the subject. The digest of a WFDB header takes in the files that hold its signals.
"""

import hashlib
import tempfile
import unicodedata
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import BinaryIO

import numpy as np
from pydantic import BaseModel, ConfigDict

from mixres_shared.errors import MixresError
from mixres_shared.recordings import ReadOptions, open_recording
from mixres_shared.recordings.collection import Entry
from mixres_shared.recordings.formats.wav import find_samples
from mixres_shared.recordings.formats.wfdb_header import signal_files
from mixres_shared.recordings.problems import blame

_FEWEST_CHANGES = 8
"""A version whose samples change less often than this, such as one of silence, could be the start of any file."""
_EXAMINED_BYTES = 2**24
"""Those changes are looked for in this much of the version."""
_BLOCK_BYTES = 2**18


class Sighted(BaseModel):
    """What is remembered of one version of a file. It holds no name and no samples."""

    model_config = ConfigDict(frozen=True)

    key: str
    """A digest of the file's base name and its subject."""
    recording: int
    file_digest: str
    content_bytes: int
    """The length of the content, which is a WAV file's samples, or all of any other file."""
    content_digest: str


Earlier = Callable[[str], Sequence[Sighted]]
"""A function that returns what was remembered under a key, in any order."""


@dataclass(frozen=True)
class _Content:
    """Where a file has the bytes that stay as they are when it grows."""

    start: int
    size: int
    encoding: bytes = b""
    """What a WAV file's header says of its samples' rate, channels and type."""


def nothing(key: str) -> Sequence[Sighted]:
    """Stand in for `Earlier` where nothing is remembered."""
    return ()


def identify(entry: Entry, options: ReadOptions, earlier: Earlier) -> Sighted:
    """Return what to remember of a file, with its recording id. For an unchanged file that is what was remembered."""
    name = unicodedata.normalize("NFC", f"{entry.path.name}/{entry.fields.get('subject', '')}")
    key = hashlib.sha256(name.encode(errors="backslashreplace")).hexdigest()[:32]
    known = sorted(earlier(key), key=lambda each: each.content_bytes)
    with blame(entry.path), entry.path.open("rb") as file:
        file_digest, size = hashlib.file_digest(file, "sha256").hexdigest(), file.tell()
        for path in signal_files(entry.path):
            with path.open("rb") as signals:
                file_digest = hashlib.file_digest(signals, partial(hashlib.sha256, file_digest.encode())).hexdigest()
        whole_digest = file_digest
        if entry.part:
            file_digest = hashlib.sha256(f"{file_digest}/{entry.fields['subject']}".encode()).hexdigest()
        if same := next((each for each in known if each.file_digest == file_digest), None):
            return same
        wav = find_samples(file)
        samples = wav and _Content(wav.start, wav.size, wav.chunks.get(b"fmt ", b"")[:64])
        content = samples or _Content(0, size)
        recording = int.from_bytes(bytes.fromhex(file_digest)[:8], "big", signed=True)
        # Only a recording's longest version can grow. Otherwise two files that part ways after one version would join.
        for version in reversed({each.recording: each for each in known}.values()):
            length = version.content_bytes
            is_start = length <= content.size and _digest(file, content, length) == version.content_digest
            examined = content.start + min(length, _EXAMINED_BYTES)
            if is_start and (entry.part is not None or _is_distinctive(file, examined, options)):
                recording = version.recording
                break
        return Sighted(
            key=key,
            recording=recording,
            file_digest=file_digest,
            content_bytes=content.size,
            content_digest=_digest(file, samples, samples.size) if samples else whole_digest,
        )


def _digest(file: BinaryIO, content: _Content, length: int) -> str:
    """Return the SHA-256 of the content's first `length` bytes."""
    digest = hashlib.sha256(content.encoding)
    file.seek(content.start)
    for done in range(0, length, _BLOCK_BYTES):
        digest.update(file.read(min(_BLOCK_BYTES, length - done)))
    return digest.hexdigest()


def _is_distinctive(file: BinaryIO, length: int, options: ReadOptions) -> bool:
    """Return whether the file's first `length` bytes hold a signal that no other file would begin with by chance."""
    file.seek(0)
    with tempfile.NamedTemporaryFile(prefix="mixres-") as copy, suppress(MixresError):
        for done in range(0, length, _BLOCK_BYTES):
            copy.write(file.read(min(_BLOCK_BYTES, length - done)))
        copy.flush()
        recording, changes = open_recording(Path(copy.name), options), 0
        for block in recording.blocks() if recording.kind != "image" else ():
            changes += int((np.abs(np.diff(block.samples)) > 0).any(axis=0).sum())
            if changes >= _FEWEST_CHANGES:
                return True
    return False
