"""An experiment's folder. Each finished cell is kept, so that a stopped run goes on where it was."""

import hashlib
import json
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from mixres_shared.disk import write_atomically
from mixres_shared.errors import MixresError
from mixres_trainer.evaluation.tables import Table
from mixres_trainer.trials.workers import side_by_side

FORMAT = 1
_Key = TypeVar("_Key")


class Findings(NamedTuple):
    figures: dict[str, Any]
    tables: list[Table]
    plot: bytes


def claim(folder: Path) -> Path:
    """Makes a new or empty folder an experiment's, and gives that of its cells."""
    cells = folder / "cells"
    if folder.exists() and not cells.is_dir() and (not folder.is_dir() or any(folder.iterdir())):
        raise MixresError(f"{folder} holds something other than an experiment. Choose another --out.")
    cells.mkdir(parents=True, exist_ok=True)
    return cells


class Cells:
    """`setting` is all that the results depend on besides a cell's key. Another setting has other cells."""

    def __init__(self, folder: Path, setting: Mapping[str, object]) -> None:
        self._folder, self._setting = claim(folder), setting

    def fill(self, keys: Sequence[_Key], work: Callable[[_Key], Callable[[], Any]], title: str) -> dict[_Key, Any]:
        """`work` gives a function for another process to run, whose result is JSON. A key is known by its repr."""
        found = {key: self._read(key) for key in keys}
        missing = [key for key, result in found.items() if result is None]
        for result, key in zip(side_by_side(map(work, missing), len(missing), title), missing, strict=True):
            found[key] = self._write(key, result)
        return found

    def keep(self, key: object, work: Callable[[], Any]) -> Any:
        """One cell, which is worked out in this process."""
        found = self._read(key)
        return self._write(key, work()) if found is None else found

    def _write(self, key: object, result: Any) -> Any:
        record = {"format": FORMAT, "setting": self._setting, "key": repr(key), "result": result}
        write_atomically(self._path(key), json.dumps(record).encode())
        return self._read(key)

    def _read(self, key: object) -> Any:
        """A damaged cell is worked out again."""
        try:
            return json.loads(self._path(key).read_bytes())["result"]
        except (FileNotFoundError, ValueError, KeyError, TypeError):
            return None

    def _path(self, key: object) -> Path:
        text = json.dumps([FORMAT, self._setting, repr(key)], sort_keys=True)
        return self._folder / f"{hashlib.sha256(text.encode()).hexdigest()[:24]}.json"
