"""Quantisers turn a window's reduced values into integer codes.

To add one, subclass `Quantiser` in a new file here and list the class in QUANTISERS.
"""

from mixres_shared.errors import MixresError
from mixres_shared.signal.quantisers.cosine import Cosine
from mixres_shared.signal.quantisers.quantiser import Quantiser
from mixres_shared.signal.quantisers.uniform import Bits, Exact, Step

QUANTISERS: tuple[type[Quantiser], ...] = (Bits, Cosine, Step, Exact)


def parse_quantiser(text: str) -> Quantiser:
    """Read the part of a resolution after its `@`, such as `bits8`."""
    for kind in QUANTISERS:
        if quantiser := kind.parse(text):
            return quantiser
    *others, last = (kind.syntax for kind in QUANTISERS)
    raise MixresError(f"unknown quantiser {text!r}: use {', '.join(others)}, or {last}")
