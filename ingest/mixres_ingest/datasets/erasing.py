"""`ingest erase`: removing a subject or a device from the store for good."""

import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import UTC, datetime

import pyarrow as pa
import pyarrow.compute as pc

from mixres_ingest.receive.intake import holds_erased_data
from mixres_ingest.store.erasures import ERASED, Erasures, Kind
from mixres_ingest.store.log import DataFile
from mixres_ingest.store.quarantine import Quarantine, device_of
from mixres_ingest.store.roster import all_rosters
from mixres_ingest.store.store import IMPORTED, Store
from mixres_ingest.store.table import Table
from mixres_ingest.store.timelines import Timelines
from mixres_ingest.store.upkeep import stray_files
from mixres_shared.errors import MixresError

_WHOSE = ["device", "subject", "time", "recording"]
_ABANDONED_SECONDS = 5


@dataclass
class Erased:
    """How much an erasure removed, with warnings about data that it could not reach."""

    summaries: int = 0
    predictions: int = 0
    diary_rows: int = 0
    quarantined: int = 0
    warnings: list[str] = field(default_factory=list)


def erase(store: Store, kind: Kind, name: str, *, dry_run: bool) -> Erased:
    """Remove a subject or a device from every file of the store, and record that they are erased.

    Every step can be repeated, so running it again finishes an erasure that was cut short. A dry run only counts.
    """
    if name in (IMPORTED, ERASED):
        raise MixresError(f"{name} is nobody. Import recordings with a {{subject}} in --pattern, and erase that.")
    erasures, timelines, quarantine = Erasures(store), Timelines(store.labels), Quarantine(store.storage)
    result, now = Erased(), datetime.now(UTC)
    assigned = timelines.devices_of(name) if kind == "subject" else set()
    devices, recordings = {name, *assigned}, set[int]()
    for table_name, table in store.device_tables.items():
        for rows in table.scan(_WHOSE):
            own = rows.filter(pc.equal(rows["device"] if kind == "device" else timelines.subjects(rows), name))
            devices.update(own["device"].unique().to_pylist())
            recordings.update(own["recording"].unique().to_pylist() if kind == "subject" else ())
            setattr(result, table_name, getattr(result, table_name) + len(own))
    # Their files may also have been imported before anyone said whose they were.
    nameless = len(store.summaries.read(["recording"], {"subject": [IMPORTED], "recording": recordings}))
    result.summaries += nameless
    diaries = store.labels.read(["device", "end"], {kind: [name]})
    result.diary_rows = len(diaries)
    # A rejected batch may be too broken to say whose it is, so all those of their devices go.
    result.quarantined = sum(device_of(each) in devices for each in quarantine.batches())
    is_heard = kind == "device" and any(name in roster.devices for roster in all_rosters(store.storage))
    if result == Erased() and not is_heard and not erasures.has(kind, name):
        raise MixresError(f"The store has no {kind} {name!r}. Nothing was erased.")
    if kind == "subject":
        result.warnings = _warnings(store, assigned, diaries.filter(pc.field("end") > now), name)
    if dry_run:
        return result

    erasures.add(kind, name)
    for table in store.device_tables.values():
        table.interrupt()
    for batch in quarantine.batches():
        if device_of(batch) in devices or holds_erased_data(erasures, device_of(batch), quarantine.read(batch)):
            quarantine.remove(batch)
    if nameless:  # first, while their named rows still say which recordings those are
        is_theirs = (pc.field("subject") == IMPORTED) & pc.field("recording").isin(recordings)
        _purge(store.summaries, _WHOSE, lambda rows: rows.filter(~is_theirs))
    for table in store.device_tables.values():
        _purge(table, _WHOSE, erasures.without)
    _purge(store.labels, store.labels.columns, lambda rows: _diaries_without(rows, erasures, now))
    for roster in all_rosters(store.storage):
        roster.forget(lambda device: erasures.has("device", device))
        roster.save()
    return result


def _warnings(store: Store, assigned: set[str], still_open: pa.Table, subject: str) -> list[str]:
    warnings = [
        f"They still have {device}. What it captures from now on is stored as someone else's: reassign or revoke it."
        for device in sorted(still_open["device"].unique().drop_null().to_pylist())
    ]
    rows = store.summaries.read(["device", "subject", "time"], {"device": assigned})
    untimed = rows.filter(pc.field("time").is_null() & (pc.field("subject") != subject))
    return warnings + [
        f"{each['counts']:,} summaries of {each['values']} have no time. If they are theirs, erase that device too."
        for each in untimed["device"].value_counts().to_pylist()
    ]


def _diaries_without(rows: pa.Table, erasures: Erasures, now: datetime) -> pa.Table:
    """Their time with a device stays, nameless, and ends now at the latest: it may go to someone else."""
    is_theirs = erasures.among("subject", rows["subject"])
    latest = pa.scalar(now, rows["end"].type)
    ends = pc.if_else(pc.greater(rows["end"], latest), latest, rows["end"])
    changed = {
        "subject": pc.if_else(is_theirs, ERASED, rows["subject"]),
        "end": pc.if_else(is_theirs, ends, rows["end"]),
    }
    rows = pa.table([changed.get(name, rows[name]) for name in rows.column_names], schema=rows.schema)
    is_their_label = pc.and_(is_theirs, pc.is_null(rows["device"]))
    return rows.filter(pc.invert(pc.or_(is_their_label, erasures.among("device", rows["device"]))))


def _purge(table: Table, columns: list[str], keep: Callable[[pa.Table], pa.Table]) -> None:
    """Rewrite the files that hold their rows, then delete every file that the log has dropped and that holds any."""

    def holds_any(file: DataFile) -> bool:
        with suppress(FileNotFoundError):
            return any(not keep(rows).equals(rows) for rows in table.read_file(file, columns))
        return False

    def stray_holds_any(name: str) -> bool:
        """One that is half written is given a moment to be finished. If its writer lives, it will write it again."""
        deadline = time.monotonic() + _ABANDONED_SECONDS
        while time.monotonic() < deadline:
            with suppress(MixresError):
                return holds_any(DataFile(0, 0, name, 0, 0))
            time.sleep(0.2)
        return True

    clean: set[DataFile] = set()
    is_done = False
    while not is_done:  # a file may be merged while it is being looked at
        table.log.refresh()
        files = [each for each in table.log.files() if each not in clean]
        dirty = list(filter(holds_any, files))
        for file in dirty:
            table.rewrite([file], keep)
        is_done = not dirty and all(map(table.has_file, files))
        clean.update(set(files) - set(dirty))
    table.delete_strays(list(filter(stray_holds_any, stray_files(table))))
