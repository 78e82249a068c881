"""A fleet folder, as programs see it."""

import os
from pathlib import Path
from typing import Any

import pyarrow as pa

from mixres_ingest.dataset import Dataset
from mixres_ingest.keys import ensure_identity, signing_key
from mixres_ingest.releases import Releases
from mixres_ingest.roster import Roster
from mixres_ingest.status import fleet_status
from mixres_ingest.store import Store
from mixres_shared.disk import locked


class Fleet:
    """The cloud side's state: `folder`, else $MIXRES_FLEET, else ./fleet. Reading it creates nothing."""

    def __init__(self, folder: str | os.PathLike[str] | None = None) -> None:
        self.folder = Path(folder or os.environ.get("MIXRES_FLEET") or "fleet")

    def status(self) -> dict[str, Any]:
        """What `ingest status --json` prints."""
        return fleet_status(self._store(), Roster(self.folder / "roster.json"))

    def dataset(self, stream: str | None = None, *, version: int | None = None) -> Dataset:
        """One stream's windows, now or at an earlier dataset's `version`. A lone stream needs no name."""
        return Dataset(self._store(), stream, version)

    def predictions(self) -> pa.Table:
        """Every prediction that devices have sent."""
        table = self._store().predictions
        return table.read(table.schema.names)

    def release(self, model: bytes, *, stream: str) -> int:
        """Sign a model for every device that has this stream; `serve` delivers it. Returns its number."""
        identity = ensure_identity(self.folder)
        key = signing_key(self.folder, identity)
        with locked(self.folder / "control.lock"):
            return Releases(self._store().control).add(model, fleet=identity.name, stream=stream, key=key).number

    def _store(self) -> Store:
        return Store(self.folder / "store")
