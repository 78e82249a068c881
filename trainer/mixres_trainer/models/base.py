"""What lets a model be written once for one axis and for two, and be chosen in a recipe."""

from abc import abstractmethod
from typing import Annotated, Any, ClassVar

from pydantic import BaseModel, ConfigDict, Field
from torch import nn

from mixres_shared.errors import MixresError

Size = tuple[int, ...]
"""(samples,) or (height, width)."""
Count = Annotated[int, Field(ge=1, le=8192)]
Few = Annotated[int, Field(ge=1, le=64)]
Rate = Annotated[float, Field(ge=0, lt=1)]


class Settings(BaseModel):
    """A table of a recipe."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)


class ModelSettings(Settings):
    family: ClassVar[str]
    """What `--model` calls it."""

    @abstractmethod
    def build(self, channels: int, size: Size, classes: int) -> nn.Module: ...

    def options(self) -> dict[str, Any]:
        """The model's own keyword arguments."""
        return self.model_dump(exclude={"name"}, exclude_none=True)


def convolution(size: Size) -> type[nn.Conv1d] | type[nn.Conv2d]:
    if len(size) not in (1, 2):
        raise MixresError(f"A size is (samples,) or (height, width), not {size}.")
    return nn.Conv1d if len(size) == 1 else nn.Conv2d


def batch_norm(size: Size) -> type[nn.BatchNorm1d] | type[nn.BatchNorm2d]:
    return nn.BatchNorm1d if len(size) == 1 else nn.BatchNorm2d
