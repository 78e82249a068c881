"""The interface of a quantiser, which turns a window's reduced values into integer codes and back."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import ClassVar, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from mixres_shared.stream import Samples

LARGEST_VALUE = float(np.finfo(np.float32).max)
"""No decoded value may lie beyond this, because models read float32."""
RANGE_IN_DEVIATIONS = 6
"""About how many standard deviations a window's values span."""
Floor = Callable[[Samples], Samples]
"""A function that takes values [channels, *shape] and returns each channel's value for silence.

No value lies below it. Only the method `bands` has one, and a quantiser is free to ignore it.
"""


class Quantised(NamedTuple):
    """One window as a summary stores it. The sizes and dtypes are fixed, and the quantiser says what they mean.

    All three travel with every window. An arbitrary float costs nearly 8 bytes, so draw steps from few values, such as
    powers of two. Keep codes small and not negative, since batches are sized and packed by the largest. To keep a real
    number such as a mean, store it as an offset, in units of the step.
    """

    steps: NDArray[np.float64]
    """One positive number below LARGEST_VALUE for each channel. A quantiser that needs no step stores ones."""
    offsets: NDArray[np.int64]
    """One integer for each channel. A quantiser that needs no offset stores zeros."""
    codes: NDArray[np.int32]
    """A flat array of any length, with all of the first channel's codes, then all of the next's."""


class Quantiser(ABC):
    """A way to turn values into codes, which a resolution names after its `@`.

    A quantiser is a frozen dataclass that holds all it needs: a step, a number of bits, or a codebook. Devices call
    `encode`, ingest calls `find_fault` on what arrives, and whoever reads the store calls `decode`. A window's codes
    must not depend on any other window. Entropy coding comes later, over many windows of a batch, in `pack`.

    The tests hold every class in QUANTISERS to this contract. They also ask that one of its example spellings gives
    each channel of a sine back to within half of its mean deviation, whatever the channel's offset and scale.
    """

    syntax: ClassVar[str]
    """How users write it, for the message about an unknown quantiser. It includes a spelling that `parse` reads."""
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
    def precision(self) -> float:
        """Estimate how many bits of a typical window's range it resolves. This only ranks quantisers, finest last."""

    @abstractmethod
    def encode(self, values: Samples, channels: int, floor: Floor | None) -> list[Quantised]:
        """Quantise the finite values of several windows, [windows × channels, *shape], into one result each.

        The first `channels` rows are the first window, and so on; windows come together only because that is faster.
        `floor` is the method's, if it has one, and may be used to leave silence out.
        """

    @abstractmethod
    def decode(self, window: Quantised, shape: tuple[int, ...], floor: Floor | None) -> Samples:
        """Return one window's values, [channels, *shape], given the `floor` that `encode` was given."""

    @abstractmethod
    def find_fault(
        self, windows: Quantised, code_counts: NDArray[np.int64], shape: tuple[int, ...], floor: Floor | None
    ) -> str | None:
        """Say why some windows that came over the network cannot be decoded, or return None if they can.

        Anything that passes is stored, so `decode` must turn it into values within LARGEST_VALUE without raising. Each
        array of `windows` holds all of them end to end, and `code_counts` has each one's number of codes. Ingest has
        checked already that each channel has one offset and one positive step.
        """

    def least_step(self, shape: tuple[int, ...]) -> float:
        """Return the smallest step that it rounds with, as a multiple of the one that a summary stores."""
        return 1.0

    def pack(
        self, windows: Quantised, code_counts: NDArray[np.int64], shape: tuple[int, ...], floor: Floor | None
    ) -> bytes | None:
        """Entropy code some of its own windows, given as for `find_fault`, or return None to leave that to Parquet."""
        return None

    def unpack(
        self, packed: bytes, count: int, shape: tuple[int, ...], floor: Floor | None
    ) -> tuple[Quantised, NDArray[np.int64]]:
        """Return exactly the `count` windows that were packed, end to end, and each one's number of codes.

        Here `shape` is [channels, *one channel's shape]. The bytes may be anyone's: raise ValueError if they are bad.
        """
        raise ValueError("its quantiser packs nothing")
