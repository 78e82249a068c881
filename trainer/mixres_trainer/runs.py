"""A run folder: the model that a fit made, and the record of how."""

import json
import os
import tempfile
from collections.abc import Mapping
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from mixres_shared.disk import sync, write_atomically
from mixres_shared.errors import MixresError, explain

_FORMAT = 1


class Run(BaseModel):
    model_config = ConfigDict(frozen=True)

    folder: Path = Field(exclude=True)
    created: datetime
    stream: str
    store_version: str
    config: dict[str, Any]
    view: str
    labels: list[str]
    train_windows: dict[str, int]
    """By resolution."""
    test_windows: int
    test_split: str
    accuracy: float
    """On the test windows, each at the best resolution that the store has of it."""
    accuracy_by_resolution: dict[str, float]
    onnx_max_error: float

    @property
    def model(self) -> Path:
        return self.folder / "model.onnx"

    @classmethod
    def open(cls, path: str | os.PathLike[str]) -> Self:
        """`path` is a run's folder, or a file in it."""
        folder = Path(path).parent if Path(path).is_file() else Path(path)
        try:
            record = json.loads((folder / "run.json").read_bytes())
            if record["format"] > _FORMAT:
                raise MixresError(
                    f"{folder} has format {record['format']}, and this mixres reads {_FORMAT}. Upgrade it."
                )
            return cls.model_validate(record | {"folder": folder})
        except FileNotFoundError:
            raise MixresError(f"{folder} is no run: it has no run.json. `trainer fit` makes one.") from None
        except ValidationError as error:
            raise MixresError(f"{folder / 'run.json'} is damaged: {explain(error)}.") from None
        except (json.JSONDecodeError, UnicodeDecodeError, KeyError, TypeError):
            raise MixresError(f"{folder / 'run.json'} is damaged. Fit again.") from None


def check_free(folder: Path) -> None:
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise MixresError(f"{folder} is in use, and a run never overwrites anything. Choose another --out.")


def new_run_folder(fleet_folder: Path) -> Path:
    return fleet_folder / "runs" / datetime.now(UTC).strftime("%Y%m%d-%H%M%S-%f")[:-3]


def latest_run(fleet_folder: Path) -> Run:
    records = sorted((fleet_folder / "runs").glob("[!.]*/run.json"))
    if not records:
        raise MixresError(f"{fleet_folder} has no runs. Make one with `trainer fit`, or name a run's folder.")
    return max(map(Run.open, records), key=lambda run: run.created)


def save_run(run: Run, files: Mapping[str, bytes]) -> None:
    """The folder appears whole or not at all."""
    folder = run.folder.resolve()
    folder.parent.mkdir(parents=True, exist_ok=True)
    record = json.dumps({"format": _FORMAT, **run.model_dump(mode="json")}, indent=2)
    with tempfile.TemporaryDirectory(dir=folder.parent, prefix=".unfinished-") as scratch:
        draft = Path(scratch, "run")
        draft.mkdir()
        for name, content in {**files, "run.json": f"{record}\n".encode()}.items():
            write_atomically(draft / name, content)
        check_free(folder)
        draft.replace(folder)
    sync(folder.parent)
