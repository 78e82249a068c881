"""What the fleet has been told, as signed documents and notes in the control table, and which devices it knows."""

import hashlib
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import lru_cache
from typing import Any

import pyarrow as pa
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from pydantic import BaseModel

from mixres_ingest.store.roster import Sighting
from mixres_ingest.store.table import Table
from mixres_shared.errors import MixresError
from mixres_shared.names import check_name
from mixres_shared.picks import Pick
from mixres_shared.wire.control import fingerprint
from mixres_shared.wire.documents import Manifest
from mixres_shared.wire.signed import Content, Document, Envelope, Kind, Targets, sign

Row = dict[str, Any]
_MOST_FORGOTTEN = 1_000_000
"""So that one device cannot use up all numbers."""


@dataclass(frozen=True)
class Entry:
    document: Document
    content: bytes
    payload: bytes
    fingerprint: str
    created: datetime

    @property
    def number(self) -> int:
        return self.document.number

    @property
    def manifest(self) -> Manifest:
        return Manifest.decode(self.content)


class Rollout(BaseModel):
    """How far a release may go for now. It is not signed, as `serve` changes it, and can only narrow the targets."""

    stages: list[float] = [1.0]
    """Each takes the targets whose rank is below it."""
    stage: int = 0
    soak_seconds: float = 0.0
    is_cautious: bool = False
    halted: str | None = None
    run: str | None = None
    restores: int | None = None
    """For a rollback, the release whose model it is."""

    @property
    def is_staging(self) -> bool:
        return not self.halted and self.stage < len(self.stages) - 1


class Setting(BaseModel):
    """One `ingest policy` command. The policies that are signed follow from all of them."""

    devices: list[str] | None = None
    stream: str | None = None
    changes: dict[str, Any] = {}
    reset: bool = False


@dataclass(frozen=True)
class Signer:
    fleet: str
    key: Ed25519PrivateKey

    def row(self, kind: Kind, number: int, stream: str | None, targets: Targets, content: Content) -> Row:
        body = content.encode()
        digest = hashlib.sha256(body).hexdigest()
        document = Document(
            kind=kind, fleet=self.fleet, stream=stream, number=number, targets=targets, content_sha256=digest
        )
        text, payload = document.encode().decode(), sign(document, body, self.key)
        return {"kind": kind, "stream": stream, "number": number, "document": text, "payload": payload}


def note(kind: str, content: BaseModel, number: int | None = None) -> Row:
    return {"kind": kind, "number": number, "document": content.model_dump_json()}


class Ledger:
    def __init__(self, control: Table) -> None:
        self._control = control
        self.version = 0
        self.signed: dict[Kind, list[Entry]] = {"release": [], "policy": [], "request": []}
        """Oldest first."""
        self.requests_of: defaultdict[str, list[Entry]] = defaultdict(list)
        self.rollouts: dict[int, Rollout] = {}
        self.settings: list[Setting] = []
        self._models: dict[str, int] = {}
        self.model = lru_cache(maxsize=2)(self._read_model)
        self.refresh()

    def refresh(self) -> bool:
        """Take in what was added since. Returns whether anything was."""
        if (version := self._control.log.refresh()) == self.version:
            return False
        span = {"after": self.version, "version": version}
        models = self._control.read(["document", "version"], {"kind": ["model"]}, **span).to_pydict()
        where = {"kind": [*self.signed, "rollout", "setting"]}
        rows = self._control.read(["kind", "number", "created", "document", "payload"], where, **span).to_pylist()
        self._models |= zip(models["document"], models["version"], strict=True)
        for row in rows:
            if row["kind"] == "rollout":
                self.rollouts[row["number"]] = Rollout.model_validate_json(row["document"])
            elif row["kind"] == "setting":
                self.settings.append(Setting.model_validate_json(row["document"]))
            else:
                payload, document = row["payload"], Document.decode(row["document"])
                entry = Entry(
                    document, Envelope.decode_with_body(payload)[1], payload, fingerprint(payload), row["created"]
                )
                self.signed[document.kind].append(entry)
                for device in document.targets.devices or () if document.kind == "request" else ():
                    self.requests_of[device].append(entry)
        self.version = version
        return bool(rows)

    def last_number(self, kind: Kind) -> int:
        return self.signed[kind][-1].number if self.signed[kind] else 0

    def next_number(self, kind: Kind, sightings: Mapping[str, Sighting]) -> int:
        """Also above what devices have, as a store that was restored from a backup has forgotten some."""
        last = self.last_number(kind)
        taken = (number for each in sightings.values() for number in each.heartbeat.numbers(kind))
        return max([last, *(number for number in taken if number < last + _MOST_FORGOTTEN)]) + 1

    def release(self, number: int) -> Entry:
        if number not in self.rollouts:
            raise MixresError(f"There is no release {number}. `ingest status` lists them.")
        return next(each for each in reversed(self.signed["release"]) if each.number == number)

    def is_open_to(self, release: Entry, device: str) -> bool:
        rollout, targets = self.rollouts[release.number], release.document.targets
        return not rollout.halted and targets.includes(device) and targets.rank(device) < rollout.stages[rollout.stage]

    def release_for(self, device: str, stream: str) -> Entry | None:
        own = (each for each in reversed(self.signed["release"]) if each.document.stream == stream)
        return next((each for each in own if self.is_open_to(each, device)), None)

    def policy_for(self, device: str) -> Entry | None:
        return next((each for each in reversed(self.signed["policy"]) if each.document.targets.includes(device)), None)

    def add(self, make: Callable[[], Sequence[Row]]) -> None:
        """In one commit. If another writer comes first, `make` is asked again, in view of what that added."""
        self.refresh()
        while (rows := make()) and not self._control.append(
            self._table(rows), lambda own: own[:0] if self.refresh() else own
        ):
            pass
        self.refresh()

    def add_model(self, content: bytes) -> None:
        """In a commit of its own, so that reading the documents never reads a model."""
        if (digest := hashlib.sha256(content).hexdigest()) not in self._models:
            self._control.append(self._table([{"kind": "model", "document": digest, "payload": content}]))

    def _table(self, rows: Sequence[Row]) -> pa.Table:
        return pa.Table.from_pylist([row | {"created": datetime.now(UTC)} for row in rows], self._control.schema)

    def _read_model(self, digest: str) -> bytes:
        version = self._models[digest]
        content: bytes = self._control.read(["payload"], after=version - 1, version=version)["payload"][0].as_py()
        return content


@dataclass(frozen=True)
class Members:
    sightings: dict[str, Sighting]
    enrolled: Collection[str] = ()

    def named(self, devices: Sequence[str]) -> list[str] | None:
        """None for all. A name that is neither enrolled nor heard from is nearly always a typo."""
        names = list(dict.fromkeys(map(check_name, [devices] if isinstance(devices, str) else devices)))
        if names and not self.sightings and not self.enrolled:
            raise MixresError(f"No device is enrolled or has been heard from, so there is no '{names[0]}'.")
        if names:
            Pick("device", tuple(names)).check({"device": name} for name in (*self.sightings, *self.enrolled))
        return names or None

    def listening(self, stream: str | None = None) -> dict[str, Sighting]:
        """Those that have the fleet's key, and that stream."""
        heard = self.sightings.items()
        return {
            name: each for name, each in heard if each.heartbeat.has_key and stream in (None, *each.heartbeat.streams)
        }

    def streams(self, devices: Sequence[str] | None) -> list[str]:
        own = (each for name, each in self.sightings.items() if devices is None or name in devices)
        return sorted({stream for each in own for stream in each.heartbeat.streams})
