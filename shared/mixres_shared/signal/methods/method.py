"""The interface of a method, which reduces a window to fewer values, and the method `full`, which keeps them all."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar, Self

from mixres_shared.signal.quantisers.quantiser import Floor, Quantiser
from mixres_shared.signal.quantisers.uniform import Exact
from mixres_shared.stream import Samples, Stream, View


class Method(ABC):
    """A way to reduce a window to fewer values, which a resolution names before its `@`.

    A method is a frozen dataclass whose fields are its size. It reduces each channel independently of the others.
    """

    name: ClassVar[str]
    """The word before the colon."""
    example: ClassVar[str]
    """How users write it, for the message about a resolution that is unknown."""
    default_quantiser: ClassVar[Quantiser]
    """The quantiser of a resolution that has no `@`."""
    floor: Floor | None = None
    """A function that finds the value for silence among this method's values, if they have one."""

    @classmethod
    @abstractmethod
    def parse(cls, size: str) -> Self | None:
        """Return the method for the text after the colon, which may be empty, or None if it is no valid size."""

    @abstractmethod
    def __str__(self) -> str:
        """Return the name and the size, with defaults filled in."""

    @abstractmethod
    def shape(self, stream: Stream) -> tuple[int, ...]:
        """Return one channel's shape once reduced. Raises MixresError if the method does not suit the stream."""

    @abstractmethod
    def reduce(self, samples: Samples, stream: Stream) -> Samples:
        """Reduce samples of shape [channels, *stream.shape] to values of shape [channels, *self.shape(stream)]."""

    def halved(self) -> Self:
        """Return the same method at a size that keeps half as many values, or itself if it has no size."""
        return self

    @property
    def family(self) -> str:
        """A name that is shared by methods that differ only in how much they keep."""
        return self.name

    def views(self, stream: Stream) -> tuple[View, ...]:
        """Return the views that this method's values can feed, starting with the one that they are already in."""
        return ("waveform",) if stream.kind == "image" else ("waveform", "spectrum")

    def spread(self, values: Samples, stream: Stream) -> Samples:
        """Move the reduced values to the centres of equal cells that span the window exactly, as models expect."""
        return values


@dataclass(frozen=True)
class Full(Method):
    """The method that keeps every sample."""

    name = "full"
    example = "full"
    default_quantiser = Exact()

    @classmethod
    def parse(cls, size: str) -> Self | None:
        return None if size else cls()

    def __str__(self) -> str:
        return self.name

    def shape(self, stream: Stream) -> tuple[int, ...]:
        return stream.shape

    def reduce(self, samples: Samples, stream: Stream) -> Samples:
        return samples
