"""The names of the batches in a spool's folder, and a way to read that folder without an agent."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import pyarrow as pa

from mixres_shared.errors import MixresError
from mixres_shared.wire.journal import read_journal

BATCH_NAME = re.compile(
    r"(?P<number>[0-9]+)-(?P<epoch>[0-9a-f]{16})-(?P<kind>summaries|annotations|predictions|details)-(?P<rows>[0-9]+)"
    r"\.parquet"
)
_JOURNAL_NAME = re.compile(r"(?P<number>[0-9]+)-(?P<epoch>[0-9a-f]{16})\.journal")


@dataclass(frozen=True)
class SpooledFile:
    """What one file of a spool holds. A journal with some damaged rows has both a payload and a problem."""

    path: Path
    payload: bytes | None
    """The batch as the device would send it, not yet validated."""
    problem: str | None = None


def is_spool(folder: Path) -> bool:
    """Return whether a folder is a device's spool, or a copy of one."""
    return (folder / "tally.json").is_file() or bool(_files(folder))


def read_spool(folder: Path) -> Iterator[SpooledFile]:
    """Yield the batches that await a receipt, sealed or not, and change nothing in the folder.

    A journal gives the very bytes that the device would seal from it. One that has no rows is passed over.
    """
    for path in _files(folder):
        try:
            if path.suffix == ".parquet":
                yield SpooledFile(path, path.read_bytes())
            elif (content := read_journal(path)) and (len(content.rows) or content.lost):
                problem = f"{content.lost:,} of its rows are damaged" if content.lost else None
                yield SpooledFile(path, content.payload() if len(content.rows) else None, problem)
        except (OSError, MixresError, pa.ArrowException) as error:
            yield SpooledFile(path, None, str(error))


def _files(folder: Path) -> list[Path]:
    """Return one file for each batch, in order. If a crash left both a journal and its batch, the journal counts."""
    found: dict[tuple[int, str], Path] = {}
    for pattern in (BATCH_NAME, _JOURNAL_NAME):
        for path in folder.glob("[0-9]*"):
            if name := pattern.fullmatch(path.name):
                found[int(name["number"]), name["epoch"]] = path
    return [found[key] for key in sorted(found)]
