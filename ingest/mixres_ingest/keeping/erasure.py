"""`ingest erase`: removing a subject or a device for good.

An erasure has two halves. `erase` works out which windows are theirs and records that, in one commit, which hides them
from every reader. `finish_erasures` then deletes them. It needs only the record and can be repeated, so whoever next
writes to the store finishes an erasure that was cut short.
"""

import json
import logging
import unicodedata
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import UTC, datetime
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from mixres_ingest.keeping.exports import exports_with
from mixres_ingest.keeping.known_backups import erase_from_backups, is_in_backups
from mixres_ingest.keeping.runs import erase_from_runs
from mixres_ingest.receive.intake import erased_rows
from mixres_ingest.store.batch_ledger import record_batches
from mixres_ingest.store.erasures import ASSIGNMENTS, ERASED, LAST_START, WHOSE, Erasure, Erasures
from mixres_ingest.store.log import DataFile
from mixres_ingest.store.quarantine import Quarantine, device_of
from mixres_ingest.store.roster import all_rosters
from mixres_ingest.store.snapshot import Snapshot, refresh_index, take_snapshot
from mixres_ingest.store.store import IMPORTED, Store
from mixres_ingest.store.table import Change, Table, Where, patiently
from mixres_shared.annotation import SUBJECT
from mixres_shared.errors import MixresError
from mixres_shared.wire.forget import Kind, name_digest

_log = logging.getLogger(__name__)
_ANNOTATED = [*WHOSE, "until", "target", "source"]


@dataclass
class Erased:
    """How much an erasure removed, and what it could not reach."""

    summaries: int = 0
    predictions: int = 0
    diary_rows: int = 0
    quarantined: int = 0
    devices: list[str] = field(default_factory=list)
    """The devices that have yet to confirm that they have forgotten someone erased."""
    models: list[str] = field(default_factory=list)
    """The runs, and any releases of them, whose models have trained on someone who is erased."""
    exports: list[str] = field(default_factory=list)
    """The paths of exports that hold their data."""
    backups: list[str] = field(default_factory=list)
    """The paths of the backups from which they were erased too."""
    warnings: list[str] = field(default_factory=list)


def erase(fleet_folder: Path, store: Store, kind: Kind, name: str, *, untimed: str | None, dry_run: bool) -> Erased:
    """Remove a subject or a device from the fleet, and refuse their data from now on. A dry run only counts.

    `untimed` is "erase" or "keep". It decides for windows that have no time, on a device that they shared.
    """
    name = unicodedata.normalize("NFC", name)
    if name in (IMPORTED, ERASED):
        raise MixresError(f"{name} is nobody. Import recordings with a {{subject}} in --pattern, and erase that.")
    if untimed not in (None, "erase", "keep"):
        raise MixresError(f"--untimed takes erase or keep, not {untimed!r}.")
    result = Erased(exports=exports_with(store, name_digest(kind, name)))
    snapshot = take_snapshot(store)
    erasures, is_known = snapshot.erasures, snapshot.erasures.has(kind, name)
    erasure = _plan(snapshot, kind, name, untimed, result.warnings)
    erasures.suppose(erasure)
    devices = patiently(lambda: _count(store, erasures, result))
    erasure.devices = sorted({*erasure.devices, *(name_digest("device", each) for each in devices)})
    # A rejected batch may be too broken to say whose it is, so all those of their devices go.
    batches = Quarantine(store.storage).batches()
    result.quarantined = sum(erasure in erasures.concerning(device_of(each)) for each in batches)
    is_found = any((result.summaries, result.predictions, result.diary_rows, result.quarantined, erasure.devices))
    is_heard = kind == "device" and any(name in roster.devices for roster in all_rosters(store.storage))
    if not (is_found or is_heard or is_known or is_in_backups(store, kind, name)):
        raise MixresError(f"The store has no {kind} {name!r}. Nothing was erased.")
    result.models = _models(fleet_folder, snapshot, kind, name)
    if not dry_run:
        if is_found or not is_known:
            Erasures(store).add(erasure)
        finish_erasures(fleet_folder, store)
    reach = erase_from_backups(fleet_folder, store, finish_in_backup, dry_run=dry_run)
    result.backups, result.warnings = reach.backups, [*result.warnings, *reach.warnings]
    return result


def finish_erasures(fleet_folder: Path, store: Store, *, with_backups: bool = True) -> None:
    """Delete all that is left of anyone whose erasure has been recorded, and has not been finished."""
    if not (erasures := Erasures(store)).pending:
        return
    with store.storage.lock("erasure"):
        erasures.refresh()
        if not (pending := erasures.pending):
            return
        for table in store.device_tables:
            table.interrupt()
        record_batches(store)
        quarantine = Quarantine(store.storage)
        for batch in quarantine.batches():
            is_theirs = any(each in pending for each in erasures.concerning(device_of(batch)))
            if is_theirs or erased_rows(erasures, device_of(batch), quarantine.read(batch)).any():
                quarantine.remove(batch)
        _purge(store.summaries, WHOSE, erasures.without)
        _purge(store.annotations, _ANNOTATED, lambda rows: _annotations_without(rows, erasures))
        refresh_index(store, purge=True)
        for roster in all_rosters(store.storage):
            roster.forget(lambda device: erasures.has("device", device))
            roster.save()
        erase_from_runs(fleet_folder, erasures.has_either, also=_released_runs(store))
        if with_backups:
            for warning in erase_from_backups(fleet_folder, store, finish_in_backup).warnings:
                _log.warning("%s", warning)
        erasures.finish(pending)


def finish_in_backup(folder: Path, store: Store) -> None:
    """Finish the erasures of a backup, without going on to the backups that its own store knows of."""
    finish_erasures(folder, store, with_backups=False)


def _released_runs(store: Store) -> dict[Path, list[int]]:
    """Return the folder of each run that has been released, with the numbers of its releases."""
    runs = {row["number"]: json.loads(row["document"]).get("run") for row in store.records("rollout")}
    return {Path(run).resolve(): [each for each in runs if runs[each] == run] for run in runs.values() if run}


def _models(fleet_folder: Path, snapshot: Snapshot, kind: Kind, name: str) -> list[str]:
    """Describe the models that have trained on someone erased.

    A run knows its subjects by the names that they had then, so all names that their recordings have borne count.
    """
    query = f"""
        SELECT DISTINCT unnest([nfc_normalize(named), if({kind} = $name, subject, NULL)]) FROM totals
        WHERE recording IN (SELECT recording FROM totals WHERE {kind} = $name)
    """
    names, released = {name, *snapshot.sql.column(query, name=name)}, _released_runs(snapshot.store)
    runs = erase_from_runs(
        fleet_folder, lambda each: unicodedata.normalize("NFC", each) in names, dry_run=True, also=released
    )
    return [", ".join([str(run), *(f"release {each}" for each in released.get(run.resolve(), ()))]) for run in runs]


def _plan(snapshot: Snapshot, kind: Kind, name: str, untimed: str | None, warnings: list[str]) -> Erasure:
    """Return the record of an erasure, which says which recordings are theirs, and adds any `warnings` about it."""
    sql, store, now = snapshot.sql, snapshot.store, datetime.now(UTC)
    sql.run("CREATE TABLE worn AS FROM wearers('known')", known=snapshot.indexer.known(dict(ASSIGNMENTS)))
    worn = sql.rows("FROM worn WHERE subject = $name ORDER BY device", name=name) if kind == "subject" else []
    had = sorted({each["device"] for each in worn})
    for device in sorted({each["device"] for each in worn if each["until"] > now.timestamp() * 1e6}):
        warnings.append(
            f"They still have {device}. What it captures next is stored as someone else's: reassign or revoke it."
        )
    timeless = _timeless_recordings(snapshot, name, had, untimed, warnings)

    is_theirs = f"({kind} = $name OR (list_contains($timeless::BIGINT[], recording) AND subject = device))"
    recordings = f"SELECT recording FROM totals WHERE copies > 0 AND {is_theirs}"
    values = {"name": name, "timeless": timeless}
    snapshot.open_index(
        set(sql.column(f"SELECT DISTINCT file FROM totals WHERE recording IN ({recordings})", **values))
    )
    runs = sql.rows(
        f"""
        WITH windows AS (
            SELECT device, recording, start, time, {is_theirs} AS is_theirs FROM indexed
            WHERE rank = 1 AND recording IN ({recordings})
        ), numbered AS (
            SELECT *, count(*) FILTER (NOT is_theirs) OVER (PARTITION BY device, recording ORDER BY start) AS run,
                bool_and(is_theirs) OVER (PARTITION BY device, recording) AS is_whole
            FROM windows
        )
        SELECT device, recording, is_theirs, min(start) AS first, max(start) AS last,
            -- A recording that a diary has given them may go on, with the device's next wearer.
            bool_and(is_whole) AND NOT (list_contains($had::TEXT[], device) AND count(time) > 0) AS is_whole
        FROM numbered GROUP BY device, recording, is_theirs, if(is_theirs, run, NULL)
        """,
        had=had,
        **values,
    )
    own = [each for each in runs if each["is_theirs"]]
    named = sql.rows("SELECT DISTINCT sender, recording FROM totals WHERE nfc_normalize(named) = $name", name=name)
    named = named if kind == "subject" else []
    devices = {*had, *(each["device"] for each in own), *(each["sender"] for each in named)}
    spans = {
        (each["recording"], *((0, LAST_START) if each["is_whole"] else (each["first"], each["last"]))) for each in own
    }
    spans |= {(recording, 0, LAST_START) for recording in set(timeless) - {each["recording"] for each in own}}
    return Erasure(
        number=len(store.records("erasure")) + 1,
        kind=kind,
        digest=name_digest(kind, name),
        created=now,
        devices=[name_digest("device", each) for each in devices],
        recordings=sorted(spans),
        spared=sorted({name_digest("device", each["device"]) for each in runs if each["device"] not in devices}),
        corrected=sorted(
            {each["recording"] for each in named if each["sender"] == IMPORTED} - {each["recording"] for each in own}
        ),
    )


def _timeless_recordings(
    snapshot: Snapshot, subject: str, devices: list[str], choice: str | None, warnings: list[str]
) -> list[int]:
    """Return the recordings without a time or a subject, from devices that the subject had, that go with them.

    They go if nobody else has had the device. Otherwise nothing says whose they are, and the user must choose.
    """
    where: Where = {"device": devices, "time": [None], "subject": devices}
    rows = pa.concat_tables(table.read(["device", "recording"], where) for table in snapshot.store.device_tables)
    found = snapshot.sql.rows(
        """
        SELECT device, count(*) AS count, list(DISTINCT recording) AS recordings,
            device IN (SELECT device FROM worn WHERE subject != $subject) AS is_shared
        FROM timeless GROUP BY device ORDER BY device
        """,
        timeless=rows,
        subject=subject,
    )
    recordings = []
    for each in found:
        doubt = f"{each['count']:,} rows of {each['device']} have no time, so they may be theirs or someone else's"
        if choice == "keep":
            warnings.append(f"{doubt}. They stay.")
        elif each["is_shared"] and choice is None:
            raise MixresError(f"{doubt}. Choose with --untimed erase or --untimed keep. Nothing was erased.")
        else:
            recordings += each["recordings"]
    return recordings


def _count(store: Store, erasures: Erasures, result: Erased) -> set[str]:
    """Put into `result` how many rows the erasures remove, and return the devices that those came from."""
    devices = set[str]()
    result.summaries = result.predictions = result.diary_rows = 0
    for rows in store.summaries.scan(WHOSE):
        result.summaries += len(theirs := rows.filter(erasures.mask(rows)))
        devices.update(theirs["device"].unique().to_pylist())
    for rows in store.annotations.scan(_ANNOTATED):
        rows = rows.filter(pc.not_equal(rows["subject"], ERASED).fill_null(True))
        theirs = rows.filter(_is_their_annotation(rows, erasures))
        result.predictions += len(theirs.filter(pc.field("source") == "model"))
        result.diary_rows += len(theirs.filter(pc.field("recording").is_null()))
        devices.update(theirs["device"].unique().drop_null().to_pylist())
    return devices


def _is_their_annotation(rows: pa.Table, erasures: Erasures) -> np.typing.NDArray[np.bool_]:
    """Return which annotations are of anyone erased. One that says who had a device goes by the names in it."""
    is_assignment = pc.equal(rows["target"], SUBJECT).to_numpy().astype(bool)
    is_named = erasures.among("subject", rows["subject"]) | erasures.among("device", rows["device"])
    return np.where(is_assignment, is_named, erasures.mask(rows))


def _annotations_without(rows: pa.Table, erasures: Erasures) -> pa.Table:
    """Drop their annotations. Their time with a device stays, nameless, and ends at the erasure: it may pass on."""
    is_assignment = pc.equal(rows["target"], SUBJECT)
    if not pc.any(is_assignment).as_py():
        return erasures.without(rows)
    assignments = rows.filter(is_assignment)
    assignments = assignments.filter(~erasures.among("device", assignments["device"]))
    subjects, ends = assignments["subject"].to_pylist(), assignments["until"].cast(pa.int64()).to_numpy()
    changed = {
        "until": pa.array(
            np.minimum(ends, list(map(erasures.erased_at, subjects))).astype(np.int64), rows["until"].type
        ),
        "subject": pa.array([ERASED if erasures.has("subject", each) else each for each in subjects], pa.string()),
    }
    kept = pa.table([changed.get(name, assignments[name]) for name in rows.column_names], schema=rows.schema)
    others = rows.filter(pc.invert(is_assignment))
    if (without := erasures.without(others)) is others and kept.equals(rows.filter(is_assignment)):
        return rows
    return pa.concat_tables([kept, without])


def _purge(table: Table, columns: list[str], change: Change) -> None:
    """Rewrite each file whose rows `change` changes, and then delete every file that the log does not name."""

    def is_dirty(file: DataFile) -> bool:
        with suppress(FileNotFoundError):
            return any(change(rows) is not rows for rows in table.read_file(file, columns))
        return False

    clean: set[DataFile] = set()
    is_done = False
    while not is_done:  # a file may be merged while it is being looked at
        table.log.refresh()
        files = [each for each in table.log.files() if each not in clean]
        dirty = list(filter(is_dirty, files))
        for file in dirty:
            table.rewrite([file], change)
        clean.update(set(files) - set(dirty))
        table.log.refresh()
        is_done = not dirty and set(files) <= set(table.log.files())
    table.delete_strays(table.stray_files())
    table.log.forget_removed()
