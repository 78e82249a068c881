"""Quantisers turn a window's reduced values into integer codes.

To add one, write a subclass in a new file here and list it in QUANTISERS. If it only chooses a step and rounds,
subclass `Uniform`, as `Step` does in a dozen lines; otherwise subclass `Quantiser`. Every resolution can then name it,
and tests/shared/signal/quantisers/test_quantiser.py checks that it keeps the interface's promises.
"""

from mixres_shared.errors import MixresError
from mixres_shared.signal.quantisers.cosine import Cosine, ErrorLimit
from mixres_shared.signal.quantisers.fitted import Fitted
from mixres_shared.signal.quantisers.quantiser import Quantiser
from mixres_shared.signal.quantisers.uniform import Bits, Exact, Step

QUANTISERS: tuple[type[Quantiser], ...] = (Bits, Cosine, ErrorLimit, Fitted, Step, Exact)


def parse_quantiser(text: str) -> Quantiser:
    """Read the part of a resolution after its `@`, such as `bits8`."""
    for kind in QUANTISERS:
        if quantiser := kind.parse(text):
            return quantiser
    *others, last = (kind.syntax for kind in QUANTISERS)
    raise MixresError(f"unknown quantiser {text!r}: use {', '.join(others)}, or {last}")
