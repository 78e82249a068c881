"""Fits models that work at any resolution on a fleet's store, and deploys them to its devices."""

from typing import TYPE_CHECKING

from mixres_shared.errors import MixresError
from mixres_shared.lazy import lazy_names

if TYPE_CHECKING:
    from mixres_trainer.deploying import deploy
    from mixres_trainer.fitting import fit
    from mixres_trainer.runs import Run

__all__ = ["MixresError", "Run", "deploy", "fit"]

__getattr__ = lazy_names(__name__, {"Run": "runs", "deploy": "deploying", "fit": "fitting"})
