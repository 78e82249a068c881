"""The interface of a quantiser, which turns a window's reduced values into integer codes and back."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import ClassVar, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from mixres_shared.stream import Samples

LARGEST_VALUE = float(np.finfo(np.float32).max)
"""No decoded value may lie beyond this, because models read float32."""
Floor = Callable[[Samples], Samples]
"""Takes values [channels, *shape] and gives each channel's value for silence, below which none lies."""


class Quantised(NamedTuple):
    """One window as a summary stores it. Each quantiser says what the three arrays mean."""

    steps: NDArray[np.float64]
    """One positive number for each channel."""
    offsets: NDArray[np.int64]
    """One integer for each channel."""
    codes: NDArray[np.int32]
    """Any number of integers: all of the first channel's, then all of the next's."""


class Quantiser(ABC):
    """A way to turn values into codes, which a resolution names after its `@`.

    A quantiser is a frozen dataclass that holds all it needs: a step, a number of bits, or a codebook. It codes each
    window alone. Entropy coding comes later, over a whole batch, in `wire.batch`.
    """

    syntax: ClassVar[str]
    """How users write it, for the message about one that is unknown."""
    has_smooth_codes: ClassVar[bool] = False
    """Whether neighbouring codes are alike when the signal is smooth, so that a batch may store their differences."""

    @classmethod
    @abstractmethod
    def parse(cls, text: str) -> Self | None:
        """Return the quantiser that the lower-case text names, or None if it names none of this class."""

    @abstractmethod
    def __str__(self) -> str:
        """Return the text that `parse` reads. Summaries store it, so its meaning may never change."""

    @abstractmethod
    def encode(self, values: Samples, channels: int, floor: Floor | None) -> list[Quantised]:
        """Quantise the finite values of several windows, [windows × channels, *shape], into one result each.

        `floor` is the method's, if it has one. A quantiser may use it to leave silence out.
        """

    @abstractmethod
    def decode(self, window: Quantised, shape: tuple[int, ...], floor: Floor | None) -> Samples:
        """Return one window's values, [channels, *shape]."""

    @abstractmethod
    def find_fault(
        self, windows: Quantised, code_counts: NDArray[np.int64], shape: tuple[int, ...], floor: Floor | None
    ) -> str | None:
        """Say why some windows that came over the network cannot be decoded, or return None if they can.

        Each array of `windows` holds all of them end to end, and `code_counts` has each one's number of codes.
        Ingest has checked already that each channel has one offset and one positive step.
        """
