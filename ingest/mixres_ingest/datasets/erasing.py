"""`ingest erase`: removing a subject or a device from the store for good."""

import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from mixres_ingest.receiving.intake import is_of_erased
from mixres_ingest.store.erasures import ERASED, Erasures, Kind
from mixres_ingest.store.log import DataFile
from mixres_ingest.store.quarantine import Quarantine, device_of
from mixres_ingest.store.roster import all_rosters
from mixres_ingest.store.table import Table
from mixres_ingest.store.tables import IMPORTED, Store
from mixres_ingest.store.timelines import Timelines
from mixres_ingest.store.upkeep import stray_files
from mixres_shared.errors import MixresError

_WINDOW = ["recording", "start"]
_WHOSE = ["device", "subject", "time", "version", *_WINDOW]
_ABANDONED_SECONDS = 60


@dataclass(frozen=True)
class Erased:
    summaries: int
    predictions: int
    diary_rows: int
    quarantined: int


def erase(store: Store, kind: Kind, name: str, *, dry_run: bool) -> Erased:
    """Every step can be repeated, so running it again finishes an erasure that was cut short."""
    erasures, timelines, quarantine = Erasures(store), Timelines(store.labels), Quarantine(store.storage)
    if kind == "device" and name == IMPORTED:
        raise MixresError("Imported recordings are erased by their --subject.")
    devices = {name} if kind == "device" else timelines.devices_of(name)
    theirs = {}
    for table in store.from_devices.values():
        pieces = [table.read(_WHOSE, version=0)]
        for rows in table.scan(_WHOSE):
            pieces.append(rows.filter(pc.equal(rows["device"] if kind == "device" else timelines.subjects(rows), name)))
        theirs[table] = pa.concat_tables(pieces)
        devices.update(theirs[table]["device"].unique().to_pylist())
    counts = list(map(len, theirs.values()))
    diary_rows = len(store.labels.read([kind], {kind: [name]}))
    # A rejected batch may be too broken to say whose it is, so all those of their devices go.
    batches = [each for each in quarantine.batches() if device_of(each) in devices | {name}]
    is_heard = kind == "device" and any(name in roster.devices for roster in all_rosters(store.storage))
    if not (any(counts) or diary_rows or batches or is_heard or erasures.has(kind, name)):
        raise MixresError(f"The store has no {kind} {name!r}. Nothing was erased.")
    if dry_run:
        return Erased(counts[0], counts[1], diary_rows, len(batches))

    erasures.add(kind, name)
    for table in store.from_devices.values():
        table.interrupt()
    batches += [
        each
        for each in quarantine.batches()
        if device_of(each) not in devices | {name} and is_of_erased(erasures, device_of(each), quarantine.read(each))
    ]
    for batch in batches:
        quarantine.remove(batch)
    for table, own in theirs.items():
        _purge(
            table, _WHOSE, partial(_windows_without, erasures=erasures, theirs=own if kind == "subject" else own[:0])
        )
    _purge(store.labels, store.labels.columns, lambda rows: _diaries_without(rows, erasures))
    for roster in all_rosters(store.storage):
        roster.forget(lambda device: erasures.has("device", device))
        roster.save()
    return Erased(counts[0], counts[1], diary_rows, len(batches))


def _windows_without(rows: pa.Table, erasures: Erasures, theirs: pa.Table) -> pa.Table:
    """Earlier copies of their windows go too, such as those imported before anyone said whose they were."""
    rows = erasures.without(rows)
    others = rows.select([*_WINDOW, "version"]).append_column("at", pa.array(np.arange(len(rows))))
    others = others.filter(pc.is_in(rows["recording"], theirs["recording"].unique()))
    if not len(others):
        return rows
    pairs = others.join(theirs.select([*_WINDOW, "version"]), _WINDOW, join_type="inner", right_suffix="_theirs")
    earlier = pairs.filter(pc.field("version") < pc.field("version_theirs"))["at"].to_numpy()
    return rows.filter(~np.isin(np.arange(len(rows)), earlier))


def _diaries_without(rows: pa.Table, erasures: Erasures) -> pa.Table:
    is_theirs = erasures.among("subject", rows["subject"])
    rows = rows.set_column(0, "subject", pc.if_else(is_theirs, ERASED, rows["subject"]))
    is_their_label = pc.and_(is_theirs, pc.is_null(rows["device"]))
    return rows.filter(pc.invert(pc.or_(is_their_label, erasures.among("device", rows["device"]))))


def _purge(table: Table, columns: list[str], keep: Callable[[pa.Table], pa.Table]) -> None:
    """Rewrite the files that hold their rows, then delete every file that the log has dropped and that holds any."""

    def holds_any(file: DataFile) -> bool:
        with suppress(FileNotFoundError):
            return any(not keep(rows).equals(rows) for rows in table.read_file(file, columns))
        return False

    checked: set[DataFile] = set()
    while table.log.refresh() and (files := [each for each in table.log.files() if each not in checked]):
        if dirty := list(filter(holds_any, files)):
            for file in dirty:
                table.rewrite([file], keep)
        elif checked:
            break  # what was added after the first look came from writers that knew, or was merged from clean files
        checked.update(set(files) - set(dirty))
    stray = set(stray_files(table))
    for found in table.storage.listing(table.name):
        if found.base_name in stray:
            try:
                is_dirty = holds_any(DataFile(0, 0, found.base_name, 0, 0))
            except (MixresError, OSError):  # half written, by a writer that is at work or one that died
                is_dirty = time.time() - found.mtime_ns / 1e9 > _ABANDONED_SECONDS
            if is_dirty:
                table.storage.delete(f"{table.name}/{found.base_name}")
    if table.log.version:
        table.storage.sync(table.name)
