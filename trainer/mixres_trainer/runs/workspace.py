"""The folder of a fit that is under way, or that was killed.

Until the run is finished, its subfolder `unfinished` holds a lock, the checkpoints, and the config that was asked for.
A later fit with the same config finds them there and resumes. Beside the config stand the fit's subjects, by which an
erasure tells whether the fit concerns it.
"""

import json
import logging
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from mixres_shared.disk import PARTIAL_SUFFIX, is_locked, locked, write_atomically
from mixres_shared.errors import MixresError
from mixres_trainer.runs.run import FORMAT, MODEL, RECORD, REPORT, SPLIT, UNFINISHED, WEIGHTS, RunConfig, check_free
from mixres_trainer.training.loop import Diverged

_log = logging.getLogger(__name__)

_REQUEST = "request.json"
_LOCK = "lock"
_WORKING_FILES = re.compile(rf"{UNFINISHED}(/(lock|request\.json|(checkpoint|fold-[0-9]+)\.npz))?")
_FREE_TO_CHANGE = ("recipe.cache_mb", "recipe.checkpoint_seconds", "recipe.max_windows")
"""A resumed fit may change these keys. A checkpoint is refused anyway if the last one changes the training windows."""


class Overtaken(MixresError):
    """A subject was erased while the fit ran, and so nothing of the fit may be kept."""


def find_folder(out: Path | None, runs: Path, config: RunConfig) -> tuple[Path, str | None]:
    """Return the folder for a fit and, if the fit resumes an earlier one, the store's version at which that began.

    Without `out`, it takes an unfinished fit in `runs` that has the same config, or else a new name there. It writes
    nothing.
    """
    if out is None:
        for path in sorted(runs.glob(f"*/{UNFINISHED}/{_REQUEST}"), reverse=True):
            with suppress(MixresError):
                if not is_locked(path.with_name(_LOCK)):
                    return find_folder(path.parent.parent, runs, config)
        return runs / datetime.now(UTC).strftime("%Y%m%d-%H%M%S-%f")[:-3], None
    if not _is_unfinished(out):
        check_free(out)
        return out, None
    if is_locked(out / UNFINISHED / _LOCK):
        raise MixresError(_taken(out))
    if not _has_checkpoint(out):
        return out, None
    try:
        begun = json.loads((out / UNFINISHED / _REQUEST).read_bytes())
        if begun["format"] > FORMAT:
            raise MixresError(f"{out} has format {begun['format']}, and this mixres reads {FORMAT}. Upgrade it.")
        before, now, version = _flat(begun["config"]), _flat(config.model_dump()), begun["store_version"]
    except (FileNotFoundError, json.JSONDecodeError, UnicodeDecodeError, KeyError, TypeError):
        raise MixresError(f"{out / UNFINISHED / _REQUEST} is damaged. Remove {out}, or use a new --out.") from None
    for key in before | now:
        if before.get(key) != now.get(key) and key not in _FREE_TO_CHANGE:
            raise MixresError(
                f"{out} holds an unfinished fit whose {key} is {json.dumps(before.get(key))}, not "
                f"{json.dumps(now.get(key))}. Repeat that fit to resume it, or use a new --out."
            )
    _log.info("going on with %s%s", out, f", at the store's version {version}" if version else "")
    return out, version


@contextmanager
def working_in(folder: Path, config: RunConfig, version: str | None, subjects: list[str]) -> Iterator[None]:
    """Lock a fit's folder and note its config there, for the length of a `with` block.

    However the block ends, it leaves a finished run, a fit that can be resumed, or nothing.
    """
    workspace, is_new, is_void = folder / UNFINISHED, not folder.exists(), False
    with locked(workspace / _LOCK, if_taken=_taken(folder)):
        try:
            if (folder / RECORD).exists():  # another fit has just finished here
                check_free(folder)
            request = {"format": FORMAT, "config": config.model_dump(), "store_version": version, "subjects": subjects}
            write_atomically(workspace / _REQUEST, json.dumps(request, indent=1).encode())
            yield
        except (Diverged, Overtaken):
            is_void = True
            raise
        finally:
            if is_void or (folder / RECORD).exists() or not _has_checkpoint(folder):
                shutil.rmtree(workspace)
                if is_new and not any(folder.iterdir()):
                    folder.rmdir()


def check_not_erased(folder: Path) -> None:
    """Raise Overtaken if an erasure has marked the fit that is working in this folder."""
    if json.loads((folder / UNFINISHED / _REQUEST).read_bytes()).get("erased"):
        raise Overtaken("A subject of this fit was erased while it ran, so its model was not kept. Fit again.")


def _is_unfinished(folder: Path) -> bool:
    """Tell whether a folder holds only what an unfinished fit leaves, so that all of it may be replaced."""
    if not (folder / UNFINISHED / _LOCK).is_file():
        return False
    results = (MODEL, REPORT, WEIGHTS, SPLIT) if _has_checkpoint(folder) else ()
    names = (str(path.relative_to(folder)) for path in folder.rglob("*") if path.suffix != PARTIAL_SUFFIX)
    return all(name in results or _WORKING_FILES.fullmatch(name) for name in names)


def _has_checkpoint(folder: Path) -> bool:
    return any((folder / UNFINISHED).glob("*.npz"))


def _taken(folder: Path) -> str:
    return f"Another fit is working in {folder}. Wait for it, or use a new --out."


def _flat(table: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    """Flatten nested dicts into one whose keys are dotted paths, such as 'recipe.optimiser.name'."""
    found: dict[str, Any] = {}
    for key, value in table.items():
        found |= _flat(value, f"{prefix}{key}.") if isinstance(value, dict) else {prefix + key: value}
    return found
