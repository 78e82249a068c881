"""`ingest verify`: reading all of a store, one row group at a time, to find what is damaged. It writes nothing."""

import hashlib
import json
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from deltalake.exceptions import DeltaError

from mixres_ingest.receive.validation import check_summaries
from mixres_ingest.store.erasures import Erasures
from mixres_ingest.store.index import FOLDER, TOTALS_FILE, Index, read_index_file
from mixres_ingest.store.log import FORMAT, DataFile, damaged_entries
from mixres_ingest.store.migration import RETIRED, is_old
from mixres_ingest.store.storage import Storage, open_storage
from mixres_ingest.store.store import Store
from mixres_ingest.store.table import Table
from mixres_shared.errors import MixresError
from mixres_shared.signal.resolution import parse_resolution
from mixres_shared.wire.message import Invalid

_DAMAGE = (MixresError, Invalid, OSError, ValueError, TypeError, KeyError, OverflowError, pa.ArrowException, DeltaError)
RowCheck = Callable[[pa.Table], None]


@dataclass
class Verified:
    """How much was checked, and what was found. A fleet is sound if it has no `problems`."""

    files: int = 0
    rows: int = 0
    problems: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


def require_fleet(folder: Path) -> None:
    """Raise MixresError unless a folder has a fleet's keys, its settings or a store."""
    if not any(
        any(folder.glob(each)) for each in ("fleet.json", "release-key.pem", "store.json", "store*/*/_delta_log")
    ):
        raise MixresError(f"{folder} is no fleet: it has neither keys nor a store.")


def verify(fleet_folder: Path) -> Verified:
    """Check a fleet's store, while others may be writing to it."""
    found = open_storage(fleet_folder)
    require_fleet(fleet_folder)
    # The base class takes no locks and repairs nothing.
    store = Store(Storage(found.files, found.path("").removesuffix("/"), found.url, found.delta_options))
    result = Verified()
    try:
        is_current = not is_old(store)
    except _DAMAGE:  # it is reported with its table
        is_current = True
    if not is_current:
        result.notes.append(f"The store has the format before {FORMAT}, so only its logs and checksums were checked.")
    retired = [] if is_current else [Table(store.storage, name, pa.schema([])) for name in RETIRED]
    opened = []
    for table in (*store.tables, *retired):
        if found.folder:
            torn = damaged_entries(found.folder / table.name / "_delta_log")
            result.problems += [f"{table.name}/_delta_log/{each.name} is damaged." for each in torn]
        try:
            _check_table(table, _row_check(store, table) if is_current else None, result)
            opened.append(table)
        except _DAMAGE as error:
            result.problems.append(f"The log of {table.name} cannot be read: {error}")
    if is_current and len(opened) == len(store.tables):
        result.problems += [*_ledger_problems(store), *_index_problems(store)]
        if not result.problems and Erasures(store).pending:
            result.notes.append("An erasure is unfinished. `ingest serve` or `ingest erase` finishes it.")
    return result


def file_problem(table: Table, file: DataFile, check: RowCheck | None = None) -> str | None:
    """Read all of a table's file, and return what is wrong with it, if anything. `check` may raise for its rows."""
    name = f"{table.name}/{file.name}"
    try:
        with table.storage.files.open_input_file(table.storage.path(name)) as opened:
            if opened.size() != file.size:
                return f"{name} has {opened.size():,} bytes, and should have {file.size:,}."
            parquet, count = pq.ParquetFile(opened, page_checksum_verification=True), 0
            for group in range(parquet.num_row_groups):
                rows = parquet.read_row_group(group)
                rows.validate(full=True)
                _check_statistics(parquet.metadata, group, rows)
                if check:
                    check(rows := rows.cast(table.stored_schema))
                    _check_bounds(file, rows)
                count += len(rows)
            if not count == parquet.metadata.num_rows == file.rows:
                return f"{name} does not have the {file.rows:,} rows that it should."
    except FileNotFoundError:
        return f"{name} is missing."
    except _DAMAGE as error:
        return f"{name} is damaged: {' '.join(str(error).split())[:300].rstrip('.')}."
    return None


def _check_table(table: Table, check: RowCheck | None, result: Verified) -> None:
    """Check each file of a table. If one is merged away meanwhile, also check the files that are new by then."""
    seen, has_moved = set[DataFile](), True
    while has_moved:
        if not table.log.refresh() and not table.log.columns and table.stray_files() and not table.log.refresh():
            raise MixresError("it is missing, though the table has files.")
        has_moved = False
        for file in sorted(set(table.log.files()) - seen, reverse=True):
            seen.add(file)
            if problem := file_problem(table, file, check):
                table.log.refresh()
                if file not in table.log.files():
                    has_moved = True
                    continue
                result.problems.append(problem)
            result.files, result.rows = result.files + 1, result.rows + file.rows


def _check_statistics(footer: pq.FileMetaData, number: int, rows: pa.Table) -> None:
    """Compare a footer, which has no checksum, with the rows. Readers skip rows by what it says."""
    if (group := footer.row_group(number)).num_rows != len(rows):
        raise ValueError("its footer has a wrong number of rows")
    for at in range(group.num_columns):
        if (each := group.column(at)).physical_type != footer.schema.column(at).physical_type:
            raise ValueError("its footer has a wrong type")  # asking for such a column's statistics ends the process
        if (name := each.path_in_schema) in rows.column_names and (stated := each.statistics):
            column = rows[name]
            is_right = not stated.has_null_count or stated.null_count == column.null_count
            if stated.has_min_max:
                is_time = pa.types.is_timestamp(column.type)
                extremes = pc.min_max(column.cast(pa.int64()) if is_time else column).as_py()
                own = (stated.min_raw, stated.max_raw) if is_time else (stated.min, stated.max)
                is_right &= own == (extremes["min"], extremes["max"])
            if not is_right:
                raise ValueError(f"its footer has wrong statistics for '{name}'")


def _check_bounds(file: DataFile, rows: pa.Table) -> None:
    """Compare the rows with the bounds that the log states for their file."""
    for name in file.bounds:
        if name in rows.column_names and not all(
            file.may_hold(name, [each]) for each in pc.min_max(rows[name]).as_py().values() if each is not None
        ):
            raise ValueError(f"the log has wrong bounds for its column '{name}'")


def _row_check(store: Store, table: Table) -> RowCheck:
    """Return the check of what a table's rows mean."""
    try:
        known = store.definitions()
    except _DAMAGE:  # it is reported with the control table, and need not be again for every file
        known = None

    def check(rows: pa.Table) -> None:
        if table is store.control:
            for row in rows.select(["kind", "document", "payload"]).to_pylist():
                if row["kind"] == "model" and hashlib.sha256(row["payload"] or b"").hexdigest() != row["document"]:
                    raise ValueError("a model does not have its digest")
        elif table in store.device_tables and known is not None:
            for definition in rows["definition"].unique().drop_null().to_pylist():
                if definition not in known and definition not in store.definitions():
                    raise ValueError(f"the store does not know the stream's definition {definition}")
            if table is store.summaries:
                for kind in rows.group_by(["definition", "resolution"]).aggregate([]).to_pylist():
                    is_own = pc.and_(*(pc.equal(rows[name], value) for name, value in kind.items()))
                    check_summaries(
                        rows.filter(is_own), parse_resolution(kind["resolution"]), known[kind["definition"]]
                    )

    return check


def _ledger_problems(store: Store) -> Iterator[str]:
    """Find tables that are older than the ledger of batches, so that a lost batch would be taken for a repeat."""
    for table in store.device_tables:
        bounds = (each.bounds.get(f"{table.name}_version") for each in store.batches.log.files())
        recorded = max((each.high or 0 for each in bounds if each), default=0)
        if recorded > (version := table.log.refresh()):
            yield f"The table {table.name} has lost commits: it is at version {version}, and was at {recorded}."


def _index_problems(store: Store) -> Iterator[str]:
    storage, advice = store.storage, f"Delete the store's folder `{FOLDER}`, which is then made again."
    try:
        parquet = pq.ParquetFile(pa.BufferReader(storage.read(TOTALS_FILE)), page_checksum_verification=True)
        json.loads(parquet.metadata.metadata[b"mixres"])
        parquet.read()
    except FileNotFoundError:
        return
    except _DAMAGE:
        yield f"{TOTALS_FILE} is damaged. {advice}"
    index = Index.read(storage)
    for table, version in ((store.summaries, index.version.summaries), (store.annotations, index.version.annotations)):
        if version > table.log.refresh():
            yield f"The table {table.name} is at version {table.log.version}, though the index has seen {version}."
    if lost := {name for name in index.files().values() if read_index_file(storage, name) is None}:
        for name in sorted(lost & set(Index.read(storage).files().values())):
            yield f"{name} is missing or damaged. {advice}"
