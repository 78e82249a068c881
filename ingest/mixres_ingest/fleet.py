"""A fleet folder, as programs see it."""

import os
from pathlib import Path
from typing import Any

import pyarrow as pa

from mixres_ingest.datasets.catalogue import Catalogue
from mixres_ingest.datasets.dataset import Dataset
from mixres_ingest.datasets.erasing import Erased, erase
from mixres_ingest.datasets.labelling import Labelled, apply_diary
from mixres_ingest.datasets.selection import Selection
from mixres_ingest.datasets.status import fleet_status
from mixres_ingest.store.erasures import Erasures
from mixres_ingest.store.releases import Releases
from mixres_ingest.store.storage import open_storage
from mixres_ingest.store.tables import Store
from mixres_ingest.store.timelines import Timelines
from mixres_ingest.trust import enrolment
from mixres_ingest.trust.keys import ensure_identity, signing_key
from mixres_ingest.trust.mosquitto import OwnBroker
from mixres_shared.errors import MixresError


class Fleet:
    """The cloud side's state: `folder`, else $MIXRES_FLEET, else ./fleet. Reading it creates nothing."""

    def __init__(self, folder: str | os.PathLike[str] | None = None) -> None:
        self.folder = Path(folder or os.environ.get("MIXRES_FLEET") or "fleet")

    def status(self) -> dict[str, Any]:
        """What `ingest status --json` prints."""
        return fleet_status(self._store(), OwnBroker.read(self.folder))

    def dataset(
        self, stream: str | None = None, *, version: str | None = None, selection: Selection | None = None
    ) -> Dataset:
        """One stream's windows, now or at an earlier dataset's `version`. A lone stream needs no name."""
        return Dataset(Catalogue(self._store(), version), stream, selection or Selection())

    def predictions(self) -> pa.Table:
        """Every prediction that devices have sent, under the subject who had the device then."""
        store = self._store()
        rows = store.predictions.read(store.predictions.schema.names)
        return rows.set_column(rows.column_names.index("subject"), "subject", Timelines(store.labels).subjects(rows))

    def label(
        self,
        diary: str | os.PathLike[str],
        *,
        timezone: str | None = None,
        dates: str | None = None,
        stream: str | None = None,
        dry_run: bool = False,
    ) -> Labelled:
        """Apply a table of subject, start, end and label; or of subject, start, end and device."""
        if not self.folder.is_dir():
            raise MixresError(f"There is no fleet {self.folder}. Name it with --fleet, or make it with `ingest init`.")
        return apply_diary(self._store(), diary, timezone=timezone, dates=dates, stream=stream, dry_run=dry_run)

    def erase(self, *, subject: str | None = None, device: str | None = None, dry_run: bool = False) -> Erased:
        """Remove one subject or one device from every version of the store, and refuse what they send later."""
        if bool(subject) == bool(device):
            raise MixresError("Name one --subject or one --device to erase.")
        return erase(self._store(), "subject" if subject else "device", subject or device or "", dry_run=dry_run)

    def enroll(self, device: str, bundle: str | os.PathLike[str]) -> bool:
        """Let a device use the fleet's own broker, and write its bundle. Returns whether the broker was running."""
        if Erasures(self._store()).has("device", device):
            raise MixresError(f"'{device}' was erased, so nothing that it sends is stored. Choose another name.")
        return enrolment.enroll(self.folder, device, Path(bundle))

    def revoke(self, device: str) -> bool:
        """End a device's enrolment. Its data stays. Returns whether the broker was running."""
        return enrolment.revoke(self.folder, device)

    def release(self, model: bytes, *, stream: str) -> int:
        """Sign a model for every device that has this stream; `serve` delivers it. Returns its number."""
        identity = ensure_identity(self.folder)
        key = signing_key(self.folder, identity)
        return Releases(self._store().control).add(model, fleet=identity.name, stream=stream, key=key).number

    def _store(self) -> Store:
        return Store(open_storage(self.folder))
