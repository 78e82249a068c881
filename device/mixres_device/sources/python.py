"""A user's own source: a Python function that yields samples."""

import importlib
import importlib.util
import sys
import threading
import traceback
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any, Literal

import numpy as np
from pydantic import Field, ValidationInfo, field_validator

from mixres_device.sources.live import LiveSource, ReaderThread
from mixres_device.sources.source import SourceContext, from_config_folder
from mixres_shared.errors import MixresError
from mixres_shared.recordings import Block, Recording
from mixres_shared.recordings.table.time_units import is_epoch
from mixres_shared.recordings.table.timeline import Timeline
from mixres_shared.stream import Text


@dataclass(frozen=True)
class _Piece:
    """One item that the function yielded, with its channels' names. The block's times are the user's own."""

    names: tuple[str, ...]
    block: Block

    def __len__(self) -> int:
        return self.block.samples.nbytes


class Python(LiveSource):
    """Calls a generator with `arguments`.

    It yields samples, arrays of shape [samples, channels], or dicts by channel.
    """

    type: Literal["python"] = "python"
    function: str
    """The generator, written as `sensor.py:read` or `package.module:read`."""
    arguments: dict[str, Any] = Field(default={})
    columns: tuple[Text, ...] | None = None
    kind: Literal["sensor", "audio"] = "sensor"

    @field_validator("function")
    @classmethod
    def _from_config_folder(cls, function: str, info: ValidationInfo) -> str:
        module, _, name = function.rpartition(":")
        if not module or not name.isidentifier():
            raise MixresError("write it like sensor.py:read, or package.module:read")
        return f"{from_config_folder(Path(module), info)}:{name}" if module.endswith(".py") else function

    @property
    def description(self) -> str:
        return self.function

    def stream(self, context: SourceContext) -> None:
        if not (self.rate_hz or context.settings.rate_hz):
            raise MixresError(f"{self.function} needs a `rate_hz`: how many samples it gives a second.")
        _load(self.function)

    def _read(self, context: SourceContext, closed: threading.Event) -> Generator[_Piece, None, None]:
        items = None
        try:
            items = _load(self.function)(**self.arguments)
            yield from (piece for item in items if item is not None and (piece := self._piece(item)).block.samples.size)
        except MixresError:
            raise
        except Exception as error:
            raise MixresError(_explain(error)) from None
        finally:
            if isinstance(items, Generator):
                items.close()

    def _piece(self, item: Any) -> _Piece:
        """Convert one item. Its samples are copied, since a driver may fill the same array again."""
        times = labels = None
        if isinstance(item, Mapping):
            names = self.columns or tuple(sorted(item.keys() - {"time", "label"}))
            samples = np.array([item[name] for name in names], np.float64).reshape(len(names), -1)
            if item.get("time") is not None:
                times = np.array(item["time"], np.float64).reshape(samples.shape[1])
            if item.get("label") is not None:
                labels = np.full(samples.shape[1], str(item["label"]), object)
        else:
            samples = np.array(item, np.float64, ndmin=2).T
            if self.kind == "audio" and np.ndim(item) == 1:
                samples = samples.T
            names = self.columns or tuple(f"ch{index}" for index in range(len(samples)))
            if samples.ndim != 2 or len(samples) != len(names):
                raise MixresError(f"it gave the shape {np.shape(item)}, not [samples, {len(names)}]")
        return _Piece(names, Block(samples, times, labels))

    def _recording(self, reader: ReaderThread[_Piece], context: SourceContext) -> Recording | None:
        if (first := next(reader.peek(), None)) is None:
            return None
        rate_hz = self.rate_hz or context.settings.rate_hz
        assert rate_hz is not None
        stamps, warnings = first.block.times, list[str]()

        def blocks() -> Iterator[Block]:
            for piece in reader:
                if piece.names != first.names or (piece.block.times is None) != (stamps is None):
                    raise MixresError(f"{self.function}: its samples no longer have the channels of its first.")
                yield piece.block

        def timed() -> Iterator[Block]:
            return blocks() if stamps is None else Timeline(rate_hz, warnings).timed(blocks())

        start_time = float(stamps[0]) if stamps is not None and is_epoch(stamps[0]) else None
        return Recording(
            Path(self.function), self.kind, first.names, ("",) * len(first.names), rate_hz, timed, start_time, warnings
        )


@cache
def _load(function: str) -> Callable[..., Iterable[Any]]:
    where, _, name = function.rpartition(":")
    try:
        if where.endswith(".py"):
            sys.path.append(str(Path(where).parent))  # so that it can import the files beside it
            spec = importlib.util.spec_from_file_location(f"mixres_source_{Path(where).stem}", where)
            assert spec is not None
            assert spec.loader is not None
            module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
            spec.loader.exec_module(module)
        else:
            module = importlib.import_module(where)
        found: Callable[..., Iterable[Any]] = getattr(module, name)
    except Exception as error:
        raise MixresError(f"Cannot load {function}: {_explain(error)}.") from None
    return found


def _explain(error: Exception) -> str:
    """Describe an error with its place in the user's code, since no traceback is shown."""
    frames = traceback.extract_tb(error.__traceback__)
    theirs = next((each for each in frames if each.filename != __file__ and "importlib" not in each.filename), None)
    place = f" (line {theirs.lineno} of {Path(theirs.filename).name})" if theirs else ""
    return f"{type(error).__name__}: {error}{place}"
