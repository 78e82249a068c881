"""The interface of a method, which reduces a window to fewer values, and the method `full`, which keeps them all."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar, Self

from mixres_shared.signal.quantisers.quantiser import Floor, Quantiser
from mixres_shared.signal.quantisers.uniform import Exact
from mixres_shared.stream import Samples, Stream, View


class Method(ABC):
    name: ClassVar[str]
    example: ClassVar[str]

    @classmethod
    @abstractmethod
    def parse(cls, size: str) -> Self | None:
        """The method of the size that follows the colon, or None if that is no size of this method."""

    @abstractmethod
    def __str__(self) -> str:
        """The name and the size, with defaults filled in."""

    @property
    @abstractmethod
    def default_quantiser(self) -> Quantiser: ...

    @abstractmethod
    def shape(self, stream: Stream) -> tuple[int, ...]:
        """One channel's shape once reduced. Raises MixresError if the method does not suit the stream."""

    @abstractmethod
    def reduce(self, samples: Samples, stream: Stream) -> Samples:
        """[channels, *stream.shape] to [channels, *self.shape(stream)]."""

    def halved(self) -> Self:
        """The same method with half the values, if it has a size."""
        return self

    @property
    def family(self) -> str:
        """Methods of one family differ only in how much they keep."""
        return self.name

    def views(self, stream: Stream) -> tuple[View, ...]:
        """The views that this method's values can feed, the one that they are already in first."""
        return ("waveform",) if stream.kind == "image" else ("waveform", "spectrum")

    @property
    def floor(self) -> Floor | None:
        """A function that finds the value for silence among this method's values, if they have one."""
        return None

    def spread(self, values: Samples, stream: Stream) -> Samples:
        """The values at the centres of equal cells that span the window exactly, as models expect them."""
        return values


@dataclass(frozen=True)
class Full(Method):
    name = "full"
    example = "full"

    @classmethod
    def parse(cls, size: str) -> Self | None:
        return None if size else cls()

    def __str__(self) -> str:
        return self.name

    @property
    def default_quantiser(self) -> Quantiser:
        return Exact()

    def shape(self, stream: Stream) -> tuple[int, ...]:
        return stream.shape

    def reduce(self, samples: Samples, stream: Stream) -> Samples:
        return samples
