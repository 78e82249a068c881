"""The device side of mixres: an agent that summarises streams, ships them, and runs the models it is sent."""

from typing import TYPE_CHECKING

from mixres_shared.errors import MixresError
from mixres_shared.lazy import lazy_names

if TYPE_CHECKING:
    from mixres_device.agent import run
    from mixres_device.inference.offline import predict

__all__ = ["MixresError", "predict", "run"]

__getattr__ = lazy_names(__name__, {"predict": "inference.offline", "run": "agent"})
