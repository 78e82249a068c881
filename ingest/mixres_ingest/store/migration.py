"""Opening a store, and first bringing it up to date if an earlier release wrote it.

Format 1 kept a label and the stream's definition in each summary's row, and had tables of its own for diaries and for
predictions. Every row keeps its version, so a dataset that was pinned then is the same now.

Each step ends in one commit, and is passed over once that commit is there. So the migration can be killed at any
moment, and goes on when the store is next opened. No old file is deleted until every row is in a new one.
"""

import logging
from collections.abc import Iterable, Iterator
from itertools import count
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc
from pydantic import TypeAdapter

from mixres_ingest.store.erasures import Erasure
from mixres_ingest.store.log import FORMAT, DataFile
from mixres_ingest.store.snapshot import refresh_index
from mixres_ingest.store.storage import Storage, open_storage
from mixres_ingest.store.store import Store, conform, definition_id, part_rows
from mixres_ingest.store.table import Table
from mixres_shared.annotation import LABEL, SUBJECT
from mixres_shared.disk import is_locked
from mixres_shared.errors import MixresError

_log = logging.getLogger(__name__)
RETIRED = ("labels", "predictions")
_FILES = TypeAdapter(list[DataFile])


def open_store(fleet_folder: Path) -> Store:
    """Open a fleet's store. One that does not exist yet is empty, and is not made until something is added."""
    storage = open_storage(fleet_folder)
    if is_old(store := Store(storage)):
        if any(map(is_locked, (*fleet_folder.glob("serve-*.lock"), fleet_folder / "import.lock"))):
            raise MixresError(f"An earlier mixres is still writing to {storage}. Stop it, and run this again.")
        try:
            with storage.lock("migration"):
                if is_old(store := Store(storage)):
                    _log.warning("bringing %s up to format %d, which is done once", storage, FORMAT)
                    _migrate(store)
        except OSError as error:
            raise MixresError(f"Cannot bring {storage} up to format {FORMAT}, and nothing is lost: {error}") from None
    return store


def is_old(store: Store) -> bool:
    """Return whether the migration has still to finish. Its last step raises the format of the control table."""
    for table in (store.control, store.summaries):
        table.log.refresh()
    if store.control.log.columns:
        return store.control.log.format < FORMAT
    return store.summaries.log.format < FORMAT or any(store.storage.listing(f"{name}/_delta_log") for name in RETIRED)


def _migrate(store: Store) -> None:
    # A table that was never made is made now, as an old one, since each says how far the migration has come.
    store.control.log.create(in_format=1)
    Table(store.storage, "summaries", pa.schema({"label": pa.string()})).log.create(in_format=1)
    store.summaries.log.refresh()
    store.summaries.log.raise_format()  # from here on, an earlier release refuses the store
    store.annotations.log.refresh()
    if not any("kind" in each.bounds for each in store.control.log.files()):
        _migrate_control(store)
    if "label" in store.summaries.log.columns:
        if not store.annotations.log.files():
            _migrate_annotations(store)
        files = [each for file in store.summaries.log.files() for each in _migrated_summaries(store.summaries, file)]
        _commit(store.summaries, files, anew=True)
    for name in (*RETIRED, "migration"):
        store.storage.delete_folder(name)
    for table in (*store.device_tables, store.control):
        table.delete_strays(table.stray_files())
    refresh_index(store)
    store.control.log.raise_format()


def _migrate_control(store: Store) -> None:
    """Give the control table's rows their versions, number its erasures, and add the streams' definitions."""
    control, numbers = store.control, count(1)
    texts = _definitions(store.summaries) | _definitions(_retired(store.storage, "predictions"))

    def migrated(rows: pa.Table) -> pa.Table:
        records = rows.to_pylist()
        for row in records:
            if row["kind"] == "erasure":
                erasure = Erasure(number=next(numbers), digest=row["document"], created=row["created"])
                row["document"] = erasure.model_dump_json()
        return pa.Table.from_pylist(records, control.stored_schema)

    old = control.log.files()
    files = [each for file in old for each in control.write(map(migrated, _old_rows(control, file)))]
    added = [*(("stream", text) for text in sorted(texts)), ("migrated", "1")]
    rows = [{"kind": kind, "document": text, "version": control.log.version + 1} for kind, text in added]
    _commit(control, files + control.write([pa.Table.from_pylist(rows, control.stored_schema)]), removed=old)


def _migrate_annotations(store: Store) -> None:
    """Gather diaries, predictions and windows' own labels in the annotations table.

    That table takes over the versions of the diaries. A window's own label appeared with a version of the summaries,
    which it keeps as `migrated_at`.
    """
    annotations, diaries = store.annotations, _retired(store.storage, "labels")

    def pieces() -> Iterator[pa.Table]:
        for rows in _all_old_rows(diaries):
            is_label = pc.is_null(rows["device"])
            own = {"time": rows["start"], "until": rows["end"], "received": rows["created"]}
            own |= {"target": pc.if_else(is_label, LABEL, SUBJECT), "source": pa.repeat("diary", len(rows))}
            yield pa.table({name: rows[name] for name in ("subject", "device", "stream", "label", "version")} | own)
        for rows in _all_old_rows(_retired(store.storage, "predictions")):
            yield _unversioned(part_rows("predictions", _with_definition_ids(rows))["annotations"])
        for rows in _all_old_rows(store.summaries, without=("steps", "offsets", "codes", "shape")):
            spans = part_rows("summaries", _with_definition_ids(rows))["annotations"]
            yield _unversioned(spans.append_column("migrated_at", spans["version"]))

    annotations.log.create()
    while annotations.log.refresh() < diaries.log.version:
        annotations.interrupt()
    if files := annotations.write(_conformed(annotations, pieces())):
        _commit(annotations, files)


def _migrated_summaries(table: Table, old: DataFile) -> list[DataFile]:
    """Write one old file's rows anew, unless an earlier attempt left a note that it has."""
    note = f"migration/{old.name}.json"
    try:
        return _FILES.validate_json(table.storage.read(note))
    except FileNotFoundError:
        files = table.write(_conformed(table, map(_with_definition_ids, _old_rows(table, old))))
        table.storage.write(note, _FILES.dump_json(files))
        return files


def _retired(storage: Storage, name: str) -> Table:
    table = Table(storage, name, pa.schema([]))
    table.log.refresh()
    return table


def _definitions(table: Table) -> set[str]:
    texts: set[str] = set()
    for file in table.log.files():
        with table.open_file(file.name, read_dictionary=["definition"]) as parquet:
            texts.update(parquet.read(["definition"])["definition"].unique().dictionary_decode().to_pylist())
    return texts


def _all_old_rows(table: Table, without: Iterable[str] = ()) -> Iterator[pa.Table]:
    return (rows for file in table.log.files() for rows in _old_rows(table, file, without))


def _old_rows(table: Table, file: DataFile, without: Iterable[str] = ()) -> Iterator[pa.Table]:
    """Yield a file's rows with their `version`, which a file of format 1 lacked until it was merged."""
    dictionaries = ["definition"] if "definition" in table.log.columns else None
    with table.open_file(file.name, read_dictionary=dictionaries) as parquet:
        columns = [name for name in parquet.schema_arrow.names if name not in without]
        for group in range(parquet.num_row_groups):
            rows = parquet.read_row_group(group, columns)
            yield rows if "version" in columns else rows.append_column("version", pa.repeat(file.first, len(rows)))


def _with_definition_ids(rows: pa.Table) -> pa.Table:
    texts = rows["definition"].combine_chunks()
    ids = pa.array(map(definition_id, texts.dictionary.to_pylist()), pa.string()).take(texts.indices)
    return rows.drop_columns("definition").append_column("definition", ids)


def _unversioned(rows: pa.Table) -> pa.Table:
    """Give rows the version 0, at which they are part of every dataset."""
    return rows.drop_columns("version").append_column("version", pa.repeat(0, len(rows)))


def _conformed(table: Table, pieces: Iterable[pa.Table]) -> Iterator[pa.Table]:
    return (conform(rows.append_column("edition", pa.repeat(0, len(rows))), table.stored_schema) for rows in pieces)


def _commit(table: Table, files: list[DataFile], *, removed: Iterable[DataFile] = (), anew: bool = False) -> None:
    with table.storage.lock(table.name):
        if not table.log.commit(files, list(removed), anew=anew):
            raise MixresError(f"Another program is writing to {table.log}. Stop it, and run this again.")
