"""Mending a local Delta log after a power cut.

deltalake syncs nothing, so the log's newest files may be torn. No receipt ever rested on those: each commit is
synced before it is answered, and before the next one is made.
"""

import json
import logging
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from mixres_shared.disk import sync

_log = logging.getLogger(__name__)

ACTIONS_KEY = "mixresActions"
"""A commit says under this key how many actions it has, as one that is cut at a line's end still parses."""


def recover(log: Path) -> None:
    """The caller holds the table's lock."""
    commits = sorted(log.glob("[0-9]*.json"))
    if commits and not _is_whole(commits[-1]):
        torn = commits.pop()
        _log.warning("%s was torn by a power cut, and is undone; devices send its batches again", torn)
        torn.replace(log / f"torn-{torn.stem}")
        sync(log)
    checkpoints = sorted(log.glob("*.checkpoint.parquet"))
    if checkpoints and not _is_readable(checkpoints[-1]):
        checkpoints.pop().unlink()
    pointer = log / "_last_checkpoint"
    if pointer.exists() and not (checkpoints and _points_to(pointer, checkpoints[-1])):
        pointer.unlink()  # it only saves readers a listing


def _is_whole(commit: Path) -> bool:
    try:
        actions = [json.loads(line) for line in commit.read_bytes().splitlines()]
        (info,) = [action["commitInfo"] for action in actions if "commitInfo" in action]
    except (ValueError, TypeError):
        return False
    return len(actions) >= 1 + int(info.get(ACTIONS_KEY, 0))


def _is_readable(checkpoint: Path) -> bool:
    try:
        pq.ParquetFile(checkpoint).read()
    except (pa.ArrowException, OSError):
        return False
    return True


def _points_to(pointer: Path, checkpoint: Path) -> bool:
    try:
        return checkpoint.name.startswith(f"{json.loads(pointer.read_bytes())['version']:020}.")
    except (ValueError, KeyError, TypeError):
        return False
