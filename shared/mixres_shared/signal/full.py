"""`full`: every sample."""

from dataclasses import dataclass
from typing import Self

from mixres_shared.signal.methods.method import Method
from mixres_shared.signal.quantisers.uniform import Exact, Quantiser
from mixres_shared.stream import Samples, Stream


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
