"""From batches to receipts: validate, drop repeats, commit, and only then answer. No socket is involved."""

import logging
from dataclasses import dataclass
from typing import Literal

import pyarrow as pa

from mixres_ingest.arrivals import Arrivals
from mixres_ingest.decode import open_batch, read_rows
from mixres_ingest.quarantine import Quarantine
from mixres_ingest.store import Store, stored_rows
from mixres_shared.errors import MixresError
from mixres_shared.wire.batch import BatchHeader
from mixres_shared.wire.control import Receipt
from mixres_shared.wire.message import Damaged, Invalid, NewerFormat, check_digest

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class _Waiting:
    header: BatchHeader
    rows: pa.Table


class Intake:
    def __init__(self, store: Store, quarantine: Quarantine) -> None:
        self._store = store
        self._quarantine = quarantine
        self._arrivals = Arrivals(store)
        self._waiting: dict[tuple[str, str], _Waiting] = {}
        self.waiting_bytes = 0

    def offer(self, device: str, payload: bytes) -> Receipt | None:
        """The receipt, or None for a good new batch: `commit` answers those."""
        digest, header = None, None
        try:
            digest = check_digest(payload)
            batch = open_batch(payload)
            header = batch.header
            if (device, digest) in self._waiting:
                return None
            if self._arrivals.holds(device, header, digest):
                return _receipt("stored", digest, header)
            identity = (header.epoch, header.number, digest)
            rows = stored_rows(
                header.table,
                read_rows(batch),
                device=device,
                stream=header.stream,
                batch=identity,
                wire_bytes=len(payload),
            )
        except (Damaged, NewerFormat) as error:
            _log.warning("asked %s to keep a batch and send it again: %s", device, error)
            return _receipt("retry", digest, header, error)
        except Invalid as error:
            assert digest is not None
            return self._reject(device, payload, digest, header, error)
        self._waiting[device, digest] = _Waiting(header, rows)
        self.waiting_bytes += rows.nbytes
        return None

    def commit(self) -> list[tuple[str, Receipt]]:
        """Store all that waits, in one commit a table. Returns each device's receipts."""
        receipts = []
        for name, table in self._store.from_devices.items():
            group = {key: each for key, each in self._waiting.items() if each.header.table == name}
            if not group:
                continue
            for (device, _), each in group.items():
                self._arrivals.expect(device, each.header)
            problem = None
            try:
                table.append(pa.concat_tables(each.rows for each in group.values()))
            except (OSError, MixresError) as error:
                _log.warning("cannot write the store, so devices keep their batches: %s", error)
                problem = "ingest cannot write its store"
            for (device, digest), each in group.items():
                if problem is None:
                    self._arrivals.confirm(device, digest)
                receipts.append((device, _receipt("retry" if problem else "stored", digest, each.header, problem)))
        self._waiting.clear()
        self.waiting_bytes = 0
        return receipts

    def _reject(self, device: str, payload: bytes, digest: str, header: BatchHeader | None, why: Invalid) -> Receipt:
        try:
            self._quarantine.keep(device, digest, payload, str(why))
        except OSError:
            return _receipt("retry", digest, header, "ingest cannot write its quarantine")
        _log.warning("rejected a batch of %s, and kept it in %s: %s", device, self._quarantine.folder, why)
        return _receipt("rejected", digest, header, why)


def _receipt(
    status: Literal["stored", "retry", "rejected"],
    digest: str | None,
    header: BatchHeader | None,
    reason: object = None,
) -> Receipt:
    return Receipt(
        status=status,
        batch=digest,
        epoch=header.epoch if header else None,
        number=header.number if header else None,
        reason=str(reason)[:500] if reason else None,
    )
