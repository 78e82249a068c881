"""A fleet folder, as programs see it."""

import os
from collections.abc import Mapping, Sequence
from datetime import datetime
from pathlib import Path
from typing import Any

import pyarrow as pa

from mixres_ingest.datasets.catalogue import Catalogue
from mixres_ingest.datasets.dataset import Dataset
from mixres_ingest.datasets.erasing import Erased, erase
from mixres_ingest.datasets.labelling import Labelled, apply_diary
from mixres_ingest.datasets.selection import Selection
from mixres_ingest.fleet import releases as releasing
from mixres_ingest.fleet import requests as requesting
from mixres_ingest.fleet.ledger import Ledger, Members, Signer
from mixres_ingest.fleet.policies import KEYS, describe_policies, set_policy
from mixres_ingest.fleet.rollouts import describe_releases
from mixres_ingest.fleet.status import fleet_status
from mixres_ingest.fleet.trust import enrolment
from mixres_ingest.fleet.trust.keys import ensure_identity, signing_key
from mixres_ingest.fleet.trust.mosquitto import OwnBroker
from mixres_ingest.store.erasures import Erasures
from mixres_ingest.store.roster import last_sightings
from mixres_ingest.store.storage import open_storage
from mixres_ingest.store.store import Store
from mixres_ingest.store.timelines import Timelines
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
        return apply_diary(
            self._existing_store(), diary, timezone=timezone, dates=dates, stream=stream, dry_run=dry_run
        )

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

    def release(
        self,
        model: bytes,
        *,
        devices: Sequence[str] = (),
        percent: float | None = None,
        stages: Sequence[float] = (),
        soak_seconds: float = releasing.SOAK_SECONDS,
        run: str | None = None,
        dry_run: bool = False,
    ) -> releasing.Release:
        """Sign a model file's bytes for the devices that have its stream; `serve` delivers it.

        `stages` are percentages that come first, each once the last has run it for `soak_seconds`.
        `run` is only noted, to say where the model came from.
        """
        store, signer = self._store(), None if dry_run else self._signer
        return releasing.release(
            Ledger(store.control),
            self._members(store),
            signer,
            model,
            devices=devices,
            percent=percent,
            stages=stages,
            soak_seconds=soak_seconds,
            run=run,
        )

    def rollback(
        self, *, stream: str | None = None, to: int | None = None, devices: Sequence[str] = (), dry_run: bool = False
    ) -> releasing.Release:
        """Sign the model before the latest, or that of release `to`, as a new release."""
        store, signer = self._store(), None if dry_run else self._signer
        return releasing.rollback(
            Ledger(store.control), self._members(store), signer, stream=stream, to=to, devices=devices
        )

    def releases(self) -> list[dict[str, Any]]:
        """Each release and how far it has come, oldest first."""
        store = self._store()
        return describe_releases(Ledger(store.control), self._members(store).sightings)

    def model(self, release: int) -> bytes:
        """A release's model file."""
        ledger = Ledger(self._store().control)
        return ledger.model(ledger.release(release).manifest.model_sha256)

    def set_policy(
        self,
        *,
        resolution: str | None = None,
        full_share: str | float | None = None,
        budget: str | None = None,
        duty_cycle: str | float | None = None,
        batch_delay: str | float | None = None,
        send: str | None = None,
        devices: Sequence[str] = (),
        stream: str | None = None,
        streams: Mapping[str, Mapping[str, str | float]] | None = None,
        reset: bool = False,
    ) -> list[int]:
        """Change what the fleet, or some devices, send. "none" unsets. Returns the numbers of the signed policies.

        `streams` has further keys for single streams, so that one call can set those and a device's budget.
        """
        given = dict(zip(KEYS, (resolution, full_share, budget, duty_cycle, batch_delay, send), strict=True))
        store = self._existing_store()
        return set_policy(
            store,
            self._members(store),
            self._signer,
            given,
            devices=devices,
            stream=stream,
            streams=streams or {},
            reset=reset,
        )

    def policies(self) -> list[dict[str, Any]]:
        """What is in force for the fleet, and for each device that has settings of its own."""
        return describe_policies(Ledger(self._store().control))

    def request(
        self,
        *,
        labels: Sequence[str] = (),
        since: datetime | str | None = None,
        until: datetime | str | None = None,
        devices: Sequence[str] = (),
        subjects: Sequence[str] = (),
        stream: str | None = None,
        limit: int = requesting.DEFAULT_LIMIT,
        dry_run: bool = False,
    ) -> list[requesting.Requested]:
        """Ask each device for up to `limit` of its recent windows at full resolution."""
        wanted = Selection(devices=devices, subjects=subjects, labels=labels, since=since, until=until)
        store = self._existing_store()
        return requesting.request(store, self._members(store), None if dry_run else self._signer, stream, wanted, limit)

    def _signer(self) -> Signer:
        identity = ensure_identity(self.folder)
        return Signer(identity.name, signing_key(self.folder, identity))

    def _members(self, store: Store) -> Members:
        broker = OwnBroker.read(self.folder)
        enrolled = {each.device: not each.is_revoked for each in broker.enrolments} if broker else {}
        sightings = {name: each for name, each in last_sightings(store.storage).items() if enrolled.get(name, True)}
        return Members(sightings, [name for name, is_in in enrolled.items() if is_in])

    def _existing_store(self) -> Store:
        if not self.folder.is_dir():
            raise MixresError(f"There is no fleet {self.folder}. Name it with --fleet, or make it with `ingest init`.")
        return self._store()

    def _store(self) -> Store:
        return Store(open_storage(self.folder))
