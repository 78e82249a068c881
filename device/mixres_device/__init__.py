"""The device side of mixres: an agent that summarises streams, sends the summaries, and runs the models it is sent.

A window travels up through sources/, capture/, spool/ and uplink/. Models and policies come back down through control/,
and inference/ runs those models on the windows. agent.py joins them all, as config.py describes.
"""

from typing import TYPE_CHECKING

from mixres_shared.errors import MixresError
from mixres_shared.lazy import lazy_names

if TYPE_CHECKING:
    from mixres_device.agent import run
    from mixres_device.inference.offline import predict

__all__ = ["MixresError", "predict", "run"]

__getattr__ = lazy_names(__name__, {"predict": "inference.offline", "run": "agent"})
