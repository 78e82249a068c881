"""An experiment's results. Each finished unit of work, a cell, is kept on disk so that a stopped run can resume."""

import hashlib
import json
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from mixres_shared.disk import write_atomically
from mixres_shared.errors import MixresError
from mixres_trainer.evaluation.tables import Table
from mixres_trainer.trials.workers import run_in_parallel

FORMAT = 1
_Key = TypeVar("_Key")


class Findings(NamedTuple):
    """What an experiment reports: figures for its JSON, tables for the terminal, and a plot as SVG."""

    figures: dict[str, Any]
    tables: list[Table]
    plot: bytes


def claim(folder: Path) -> Path:
    """Make a new or empty folder an experiment's, or accept one that already is, and return the folder of its cells."""
    cells = folder / "cells"
    if folder.exists() and not cells.is_dir() and (not folder.is_dir() or any(folder.iterdir())):
        raise MixresError(f"{folder} holds something other than an experiment. Choose another --out.")
    cells.mkdir(parents=True, exist_ok=True)
    return cells


class Cells:
    """A cache of JSON results in an experiment's folder, with one file for each cell.

    A cell is known by the repr of its key and by `setting`, which must hold all else that the results depend on.
    """

    def __init__(self, folder: Path, setting: Mapping[str, object]) -> None:
        self._folder, self._setting = claim(folder), setting

    def fill(self, keys: Sequence[_Key], work: Callable[[_Key], Callable[[], Any]], title: str) -> dict[_Key, Any]:
        """Return each key's result, computing the missing ones in parallel and storing each as it finishes.

        `work` takes a key, and returns a function that another process can run to compute its result.
        """
        found = {key: self._read(key) for key in keys}
        missing = [key for key, result in found.items() if result is None]
        for result, key in zip(run_in_parallel(map(work, missing), len(missing), title), missing, strict=True):
            found[key] = self._write(key, result)
        return found

    def keep(self, key: object, work: Callable[[], Any]) -> Any:
        """Return one key's result, computing it in this process if it is missing."""
        found = self._read(key)
        return self._write(key, work()) if found is None else found

    def _write(self, key: object, result: Any) -> Any:
        """Store a result and return it as it reads back, so that a first run and a resumed one agree."""
        record = {"format": FORMAT, "setting": self._setting, "key": repr(key), "result": result}
        write_atomically(self._path(key), json.dumps(record).encode())
        return self._read(key)

    def _read(self, key: object) -> Any:
        """Return a stored result, or None if it is missing or damaged and so must be computed again."""
        try:
            return json.loads(self._path(key).read_bytes())["result"]
        except (FileNotFoundError, ValueError, KeyError, TypeError):
            return None

    def _path(self, key: object) -> Path:
        text = json.dumps([FORMAT, self._setting, repr(key)], sort_keys=True)
        return self._folder / f"{hashlib.sha256(text.encode()).hexdigest()[:24]}.json"
