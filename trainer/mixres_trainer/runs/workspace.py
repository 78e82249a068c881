"""The folder of a fit that is under way, or that was killed: what was asked for, and the checkpoints."""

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
from mixres_trainer.runs.run import FORMAT, RECORD, SPLIT, UNFINISHED, WEIGHTS, check_free
from mixres_trainer.training.loop import Diverged

_log = logging.getLogger(__name__)

_REQUEST = "request.json"
_LOCK = "lock"
_OWN = re.compile(rf"{UNFINISHED}(/(lock|request\.json|(checkpoint|fold-[0-9]+)\.npz))?")
_FREE_TO_CHANGE = ("recipe.cache_mb", "recipe.checkpoint_seconds")


def find_folder(out: Path | None, runs: Path, config: dict[str, Any]) -> tuple[Path, str | None]:
    """Where the fit goes and, if it resumes one, the store's version that that began with. Writes nothing."""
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
        before, now, version = _flat(begun["config"]), _flat(config), begun["store_version"]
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
def working_in(folder: Path, config: dict[str, Any], version: str | None) -> Iterator[None]:
    """Leaves behind a finished run, a fit that can be resumed, or nothing."""
    own, is_new, is_lost = folder / UNFINISHED, not folder.exists(), False
    with locked(own / _LOCK, if_taken=_taken(folder)):
        try:
            if (folder / RECORD).exists():  # another fit has just finished here
                check_free(folder)
            request = {"format": FORMAT, "config": config, "store_version": version}
            write_atomically(own / _REQUEST, json.dumps(request, indent=1).encode())
            yield
        except Diverged:
            is_lost = True
            raise
        finally:
            if is_lost or (folder / RECORD).exists() or not _has_checkpoint(folder):
                shutil.rmtree(own)
                if is_new and not any(folder.iterdir()):
                    folder.rmdir()


def _is_unfinished(folder: Path) -> bool:
    """Whether it holds nothing but what a fit leaves, which may then be replaced."""
    if not (folder / UNFINISHED / _LOCK).is_file():
        return False
    results = ("model.onnx", "report.html", WEIGHTS, SPLIT) if _has_checkpoint(folder) else ()
    names = (str(path.relative_to(folder)) for path in folder.rglob("*") if path.suffix != PARTIAL_SUFFIX)
    return all(name in results or _OWN.fullmatch(name) for name in names)


def _has_checkpoint(folder: Path) -> bool:
    return any((folder / UNFINISHED).glob("*.npz"))


def _taken(folder: Path) -> str:
    return f"Another fit is working in {folder}. Wait for it, or use a new --out."


def _flat(table: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    found: dict[str, Any] = {}
    for key, value in table.items():
        found |= _flat(value, f"{prefix}{key}.") if isinstance(value, dict) else {prefix + key: value}
    return found
