"""The cloud side of mixres: the service that receives batches, the store, and the fleet's keys and releases."""

from typing import TYPE_CHECKING

from mixres_shared.errors import MixresError
from mixres_shared.lazy import lazy_names

if TYPE_CHECKING:
    from mixres_ingest.dataset import Dataset, StoredWindow
    from mixres_ingest.fleet import Fleet
    from mixres_ingest.importing import import_recordings
    from mixres_ingest.service import serve

__all__ = ["Dataset", "Fleet", "MixresError", "StoredWindow", "import_recordings", "serve"]

__getattr__ = lazy_names(
    __name__,
    {
        "Dataset": "dataset",
        "StoredWindow": "dataset",
        "Fleet": "fleet",
        "import_recordings": "importing",
        "serve": "service",
    },
)
