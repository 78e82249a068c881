"""A run folder: the model that a fit made, and the record of how."""

import itertools
import json
import os
from collections.abc import Mapping
from contextlib import suppress
from datetime import datetime
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from pydantic import Field, ValidationError, field_validator

from mixres_shared.disk import write_atomically
from mixres_shared.errors import MixresError, explain
from mixres_shared.model import ModelCard
from mixres_shared.signal.front_end import FrontEnd
from mixres_shared.signal.resolution import Resolution, parse_resolution
from mixres_trainer.evaluation.metrics import Evaluation, Fold, Point

if TYPE_CHECKING:  # deploying a run needs no torch
    from torch import nn

FORMAT = 1
RECORD = "run.json"
WEIGHTS = "weights.npz"
SPLIT = "split.npz"
UNFINISHED = "unfinished"
_ELSEWHERE = "elsewhere.json"


class Run(Evaluation):
    folder: Path = Field(exclude=True)
    created: datetime
    stream: str
    store_version: str | None
    """None for arrays."""
    config: dict[str, Any]
    front_end: FrontEnd
    labels: list[str]
    train_windows: dict[str, int] = Field(min_length=1)
    """By resolution, the finest first."""
    train_subjects: list[str]
    """Those of the run that it started from too."""
    validated: list[str] = Field(min_length=1)
    """The resolutions at which devices may use the model, the finest first."""
    steps: int
    curve: list[Point]
    folds: list[Fold]
    onnx_max_error: float

    @field_validator("config")
    @classmethod
    def _is_whole(cls, config: dict[str, Any]) -> dict[str, Any]:
        if missing := {"model", "recipe", "stream", "selection"} - config.keys():
            raise ValueError(f"it lacks {', '.join(sorted(missing))}")
        return config

    @property
    def is_baseline(self) -> bool:
        """Whether the fit was told to leave the summaries out."""
        return bool(self.config.get("full_only"))

    @property
    def model(self) -> Path:
        return self.folder / "model.onnx"

    @property
    def report(self) -> Path:
        return self.folder / "report.html"

    @classmethod
    def open(cls, path: str | os.PathLike[str]) -> Self:
        """`path` is a run's folder, or a file in it."""
        folder = Path(path).parent if Path(path).is_file() else Path(path)
        try:
            record = json.loads((folder / RECORD).read_bytes())
            if record["format"] > FORMAT:
                raise MixresError(
                    f"{folder} has format {record['format']}, and this mixres reads {FORMAT}. Upgrade it."
                )
            return cls.model_validate(record | {"folder": folder})
        except FileNotFoundError:
            if (folder / UNFINISHED).is_dir():
                raise MixresError(f"{folder} is not finished. Give its `trainer fit` again to resume it.") from None
            raise MixresError(f"{folder} is no run: it has no {RECORD}. `trainer fit` makes one.") from None
        except ValidationError as error:
            raise MixresError(f"{folder / RECORD} is damaged: {explain(error)}.") from None
        except (json.JSONDecodeError, UnicodeDecodeError, KeyError, TypeError):
            raise MixresError(f"{folder / RECORD} is damaged. Fit again.") from None

    def load(self, network: "nn.Module | None" = None) -> "nn.Module":
        """The trained model, which takes and gives what the ONNX file does. A run of your own `network` needs one."""
        from mixres_trainer.training.initialisation import load_classifier

        return load_classifier(self, network)


RunGiven = Run | str | os.PathLike[str]


def open_run(given: RunGiven) -> Run:
    return given if isinstance(given, Run) else Run.open(given)


def model_file(given: RunGiven) -> Path:
    """A run's model, unless another one in its folder is named, such as the int8 one."""
    run = open_run(given)
    path = Path(given) if not isinstance(given, Run) and Path(given).suffix == ".onnx" else run.model
    if not path.is_file():
        raise MixresError(f"{path} is missing. `trainer export` makes it again.")
    return path


def trained_resolutions(run: Run) -> list[Resolution]:
    return list(map(parse_resolution, run.train_windows))


def model_card(run: Run) -> ModelCard:
    return ModelCard(tuple(run.labels), run.front_end, tuple(map(parse_resolution, run.validated)))


def check_free(folder: Path) -> None:
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise MixresError(f"{folder} is in use, and a run never overwrites anything. Choose another --out.")


def free_file(given: str | os.PathLike[str] | None, usual: str, *beside: str) -> Path:
    """The file that is given, or the usual one with a number if need be. `beside` are suffixes of its companions."""

    def taken(path: Path) -> list[Path]:
        return [each for each in (path, *map(path.with_suffix, beside)) if each.exists()]

    first = Path(usual)
    if given is None:
        numbered = (first.with_stem(f"{first.stem}-{number}") for number in itertools.count(2))
        return _writable(next(path for path in itertools.chain([first], numbered) if not taken(path)))
    if (path := Path(given)).suffix != first.suffix:
        raise MixresError(f"--out names a {first.suffix} file, like {usual}, and not {path}.")
    if there := taken(path):
        raise MixresError(f"{there[0]} is there already, and is never overwritten. Choose another --out.")
    return _writable(path)


def _writable(path: Path) -> Path:
    folder = next(each for each in path.absolute().parents if each.exists())
    if not folder.is_dir() or not os.access(folder, os.W_OK | os.X_OK):
        raise MixresError(f"Cannot write into {folder}. Choose another --out.")
    return path


def fleet_runs(fleet_folder: Path) -> list[Run]:
    """The runs in the fleet's folder, the latest first. A damaged one is passed over, unless it was written last."""
    records = sorted((fleet_folder / "runs").glob(f"*/{RECORD}"), key=lambda path: path.stat().st_mtime)
    runs = list(map(Run.open, records[-1:]))
    for record in records[:-1]:
        with suppress(MixresError):
            runs.append(Run.open(record))
    return sorted(runs, key=lambda run: run.created, reverse=True)


def latest_run(fleet_folder: Path) -> Run:
    """The run that a command takes when none is named. If a later fit was written elsewhere, the user must choose."""
    runs, elsewhere = fleet_runs(fleet_folder), _run_elsewhere(fleet_folder)
    if elsewhere and (not runs or elsewhere.created > runs[0].created):
        other = f", or {runs[0].folder}" if runs else ""
        raise MixresError(f"The latest fit was written outside the fleet. Name the run: {elsewhere.folder}{other}.")
    if not runs:
        raise MixresError(f"{fleet_folder} has no runs. Make one with `trainer fit`, or name a run's folder.")
    return runs[0]


def note_if_elsewhere(run: Run, fleet_folder: Path) -> None:
    """Tell the fleet of a run that was written outside its `runs`, so that an older one is not taken for the latest."""
    runs = fleet_folder / "runs"
    if run.folder.resolve().parent != runs.resolve() and not run.is_baseline:
        note = json.dumps({"format": FORMAT, "folder": str(run.folder.resolve())})
        with suppress(OSError):  # fitting needs only to read the fleet
            runs.mkdir(exist_ok=True)
            write_atomically(runs / _ELSEWHERE, note.encode())


def _run_elsewhere(fleet_folder: Path) -> Run | None:
    """The last run that was written outside the fleet, if it is still there."""
    try:
        return Run.open(json.loads((fleet_folder / "runs" / _ELSEWHERE).read_bytes())["folder"])
    except (OSError, ValueError, KeyError, TypeError):
        return None


def save_run(run: Run, files: Mapping[str, bytes]) -> None:
    """The record goes last, as it is what makes the folder a run."""
    record = json.dumps({"format": FORMAT, **run.model_dump(mode="json")}, indent=1)
    for name, content in {**files, RECORD: f"{record}\n".encode()}.items():
        write_atomically(run.folder / name, content)
