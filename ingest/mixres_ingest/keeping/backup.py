"""`ingest backup`: a consistent copy of a fleet that is running, which is itself a fleet's folder.

The new store is built beside the previous one, with hard links to the files that both have. It takes the other's place
only when it is whole, so a copy that is killed or that meets damage leaves the previous backup as it was.
"""

import hashlib
import os
import re
import shutil
import uuid
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc

from mixres_ingest.keeping.erasure import finish_in_backup
from mixres_ingest.keeping.known_backups import (
    LOCK_FILE,
    MARK_FILE,
    NEXT_FILES,
    VERSIONS_FILE,
    Copied,
    KnownBackup,
    Mark,
    drop_leftovers,
    erase_from_backup,
    erasures_beyond,
    has_store,
    known_backups,
    put_store_back,
    remove_folder,
)
from mixres_ingest.keeping.verification import file_problem
from mixres_ingest.store.erasures import ASSIGNMENTS, Erasures
from mixres_ingest.store.index import Index, Version, read_index_file
from mixres_ingest.store.log import damaged_entries
from mixres_ingest.store.migration import open_store
from mixres_ingest.store.snapshot import refresh_index
from mixres_ingest.store.storage import NEXT_STORE, PREVIOUS_STORE, LocalStorage
from mixres_ingest.store.store import Store
from mixres_ingest.store.table import Table, is_sorted, patiently
from mixres_shared.disk import PARTIAL_SUFFIX, locked, make_private_folder, sync
from mixres_shared.errors import MixresError

_NOT_COPIED = ("store", "store.json", NEXT_STORE, PREVIOUS_STORE, NEXT_FILES, MARK_FILE)
_KEYS = ("fleet.json", "release-key.pem", "ca-key.pem")
"""The files that never change once they are made."""


@dataclass
class BackedUp:
    """Where a backup is, the store's version in it, and how many files and bytes had to be copied."""

    path: str
    version: str = ""
    files: int = 0
    bytes: int = 0
    warnings: list[str] = field(default_factory=list)


def back_up(fleet_folder: Path, store: Store, folder: Path, key_problems: list[str]) -> BackedUp:
    """Copy a fleet to a folder that is empty, or that holds its earlier backup.

    While the fleet has `key_problems`, an earlier backup is not replaced, since it may have what the fleet has lost.
    """
    fleet_folder, folder = fleet_folder.resolve(), folder.resolve()
    _claim(fleet_folder, store, folder)
    with locked(folder / LOCK_FILE, if_taken=f"Another backup or an erasure is writing to {folder}. Try again later."):
        mark, result = Mark.read(folder), BackedUp(str(folder), warnings=list(key_problems))
        if mark:
            erase_from_backup(folder, store, finish_in_backup)
        if mark and has_store(folder):
            copy = open_store(folder)
            for reason in (
                *_changes(folder, mark, store, copy),
                *_losses(fleet_folder, folder, store, copy, key_problems),
            ):
                raise MixresError(f"{reason} The backup is left as it is. Name another folder.")
            _adopt_exports(store, copy)
        record = KnownBackup(id=uuid.uuid4().hex, path=str(folder), fleet=str(fleet_folder))
        store.add_records("backup", record.model_dump_json())
        (mark := mark or Mark(id=record.id)).write(folder)
        patiently(_StoreCopy(store, folder, result).make)
        _copy_files(fleet_folder, folder, mark, result)
        _exchange_stores(folder)
        erase_from_backup(folder, store, finish_in_backup)
    return result


def _claim(fleet_folder: Path, store: Store, folder: Path) -> None:
    """Refuse a folder that cannot take this fleet's backup, and otherwise make it, private."""
    if any(folder.is_relative_to(each.resolve()) for each in (fleet_folder, store.storage.folder or fleet_folder)):
        raise MixresError(f"{folder} lies inside the fleet. Name a folder outside it, best on another disk.")
    if not f"{folder}{fleet_folder}".isprintable():
        raise MixresError("The store cannot record these folders' names. Use names of plain text.")
    LocalStorage(folder / NEXT_STORE)  # it refuses names that a store cannot have
    if folder.exists() and not folder.is_dir():
        raise MixresError(f"{folder} is a file. Name a folder that is new or empty.")
    if mark := Mark.read(folder):
        if mark.id not in {each.id for each in known_backups(store)}:
            raise MixresError(
                f"{folder} is the backup of another fleet, or this store has been emptied or restored since. "
                "The backup is left as it is. Name another folder."
            )
    elif folder.exists():
        begun = (each.name for each in folder.iterdir() if not (each.name == NEXT_STORE and not any(each.iterdir())))
        if any(name != LOCK_FILE and not name.startswith(f"{MARK_FILE}.") for name in begun):
            raise MixresError(f"{folder} is not empty, and is not a backup. Name a folder that is new or empty.")
    elif any(each.path == str(folder) for each in known_backups(store)) and not folder.parent.exists():
        raise MixresError(f"{folder.parent} is not there, though it has had a backup. Is its disk mounted?")
    make_private_folder(folder)
    if not mark:
        with suppress(PermissionError):  # some file systems have no modes
            folder.chmod(0o700)
        make_private_folder(folder / NEXT_STORE)


def _changes(folder: Path, mark: Mark, store: Store, copy: Store) -> Iterator[str]:
    """Yield what has been done to a backup since it was made, apart from erasures and exports."""
    danger = "so it may hold what the fleet lacks."
    if any(folder.glob("serve-*.lock")):
        yield f"{folder} has been served, {danger}"
    for name in _files_of(folder):
        # An erasure mends runs.
        if name not in mark.files or not (name.startswith("runs/") or _digest(folder / name) in mark.files[name]):
            yield f"{folder / name} was added or changed after the last backup, {danger}"
    versions = Copied.read(copy).versions

    def added(table: Table, column: str) -> set[object]:
        pieces = table.scan([column], after=versions[table.name])
        return {each for rows in pieces for each in rows[column].unique().to_pylist()}

    assigned = store.annotations.read(["received"], ASSIGNMENTS)["received"].to_pylist()
    if (
        added(copy.summaries, "version")
        or added(copy.annotations, "received") - set(assigned)
        or added(copy.control, "kind") - {"erasure", "erased", "export", "backup"}
    ):
        yield f"The store in {folder} has been written to, {danger}"


def _losses(fleet_folder: Path, folder: Path, store: Store, copy: Store, key_problems: list[str]) -> Iterator[str]:
    """Yield the signs that a fleet has lost something that its backup has."""
    if (folder / _KEYS[1]).exists():
        yield from key_problems
    for name in _KEYS:
        if (folder / name).exists() and _digest(folder / name) != _digest(fleet_folder / name):
            yield f"{fleet_folder / name} is missing, or differs from the one in {folder}."
    versions = Copied.read(copy).versions
    latest = KnownBackup.model_validate_json(copy.records("backup", version=versions["control"])[-1]["document"])
    if latest not in known_backups(store):
        yield f"The store is older than the backup in {folder}, as after a restore."
    for own, theirs in zip(store.tables, copy.tables, strict=True):
        theirs.log.refresh()
        if own.log.refresh() < versions[own.name] or (versions[own.name] and own.log.identity != theirs.log.identity):
            yield f"The store's table {own.name} has lost commits that the backup in {folder} has."
    if erasures_beyond(Erasures(copy), Erasures(store)):
        yield f"Someone was erased in {folder}, and is not erased in the fleet."


def _adopt_exports(store: Store, copy: Store) -> None:
    """Record in the store the exports that were made from its backup, so that an erasure still names them."""
    theirs, own = ({row["document"] for row in each.records("export")} for each in (copy, store))
    if theirs - own:
        store.add_records("export", *sorted(theirs - own))


class _StoreCopy:
    """Builds a backup's next store. If upkeep deletes a file meanwhile, call `make` again: it keeps what it has."""

    def __init__(self, source: Store, folder: Path, result: BackedUp) -> None:
        self._source, self._result = source, result
        put_store_back(folder)
        self._previous, self._next = folder / "store", folder / NEXT_STORE
        self._storage = LocalStorage(self._next)

    def make(self) -> None:
        """Copy the store as it is now, with its index up to date."""
        source, copy = self._source, Store(self._storage)
        # This is the reverse of the order of writing, so nothing is copied without all that it rests on: the index and
        # the ledger name summaries, which need their labels, and those need their streams' definitions.
        index = Index.read(source.storage)
        tables = (source.batches, source.summaries, source.annotations, source.control)
        versions = {table.name: self._copy_log(table) for table in tables}
        for table in reversed(copy.tables):
            if table.log.refresh() != versions[table.name]:
                raise FileNotFoundError(f"the log of {table.name} lacks entries")
            self._copy_table(table)
        self._copy_index(index, version := Version.of(copy))
        for name in ("roster", "quarantine"):
            self._storage.delete_folder(name)
            for each in source.storage.listing(name):
                if not each.base_name.endswith(PARTIAL_SUFFIX):
                    with suppress(FileNotFoundError):
                        self._copy(f"{name}/{each.base_name}", is_reusable=name == "quarantine")
        refresh_index(copy, purge=True)
        self._storage.write(VERSIONS_FILE, Copied(versions=versions).model_dump_json().encode())
        for path in (*self._next.rglob("*"), self._next):
            sync(path)
        self._result.version = str(version)

    def _copy_log(self, table: Table) -> int:
        """Copy a table's log from its last checkpoint on, and return its version."""
        version, log = table.log.refresh(), f"{table.name}/_delta_log"
        table.log.sync()
        self._storage.delete_folder(log)
        names = [each.base_name for each in table.storage.listing(log)] if table.log.columns else []
        names = [each for each in names if re.fullmatch(r"\d{20}\.(json|checkpoint\.parquet)", each)]
        names = [each for each in names if int(each[:20]) <= version]
        first = max((each for each in names if each.endswith(".parquet")), default="")
        for name in (each for each in names if each >= first):
            self._storage.write(f"{log}/{name}", table.storage.read(f"{log}/{name}"), durable=False)
        for entry in damaged_entries(self._next / log):
            raise self._damaged(f"{log}/{entry.name} is damaged.")
        return version

    def _copy_table(self, table: Table) -> None:
        """Fetch the files that a copied log names, and check each that is new. Upkeep soon replaces unsorted ones."""
        in_source = {each.base_name: each.size for each in self._source.storage.listing(table.name)}
        for file in sorted(table.log.files(), key=lambda each: (is_sorted(each), -each.last)):
            name = f"{table.name}/{file.name}"
            if not (self._next / name).exists() or file_problem(table, file):
                if not self._link(name, file.size):
                    self._copy(name)
                    if problem := file_problem(table, file, lambda _: None):
                        self._storage.delete(name)
                        raise self._damaged(problem)
                elif in_source.get(file.name) != file.size:
                    own = getattr(self._source, table.name)
                    own.log.refresh()
                    if file in own.log.files():
                        self._result.warnings.append(f"The store's {name} is missing or cut short. The backup has it.")
        wanted = {each.name for each in table.log.files()}
        for each in self._storage.listing(table.name):
            if each.base_name not in wanted:
                self._storage.delete(f"{table.name}/{each.base_name}")

    def _copy_index(self, index: Index, version: Version) -> None:
        """Copy what is sound of the index. The rest is then computed."""
        self._storage.delete_folder("index")
        if index.version.summaries > version.summaries or index.version.annotations > version.annotations:
            return
        lost = []
        for file, name in index.files().items():
            if not (self._link(name) and read_index_file(self._storage, name)):
                if read_index_file(self._source.storage, name) is None:
                    lost.append(file)
                else:
                    self._copy(name)
        is_lost = pc.is_in(index.totals["file"], pa.array(lost, pa.string()))
        replace(index, totals=index.totals.filter(pc.invert(is_lost))).write(self._storage)

    def _link(self, name: str, size: int | None = None) -> bool:
        """Take a file from the previous backup, and return whether that had it."""
        old, new = self._previous / name, self._next / name
        if not old.exists() or size not in (None, old.stat().st_size):
            return False
        new.parent.mkdir(parents=True, exist_ok=True)
        new.unlink(missing_ok=True)
        try:
            os.link(old, new)
        except OSError:  # some file systems have no hard links
            shutil.copyfile(old, new)
        return True

    def _copy(self, name: str, *, is_reusable: bool = False) -> None:
        if not (is_reusable and self._link(name)):
            self._storage.write(name, content := self._source.storage.read(name), durable=False)
            self._result.files, self._result.bytes = self._result.files + 1, self._result.bytes + len(content)

    def _damaged(self, problem: str) -> MixresError:
        return MixresError(f"The store's {problem} Run `ingest verify`. Any earlier backup is left as it is.")


def _copy_files(fleet_folder: Path, folder: Path, mark: Mark, result: BackedUp) -> None:
    """Make a backup's files outside the store the same as the fleet's. The mark names each before it appears."""
    remove_folder(waiting := folder / NEXT_FILES)
    digests = {}
    for name in _files_of(fleet_folder, apart_from=folder):
        if (digest := _digest(fleet_folder / name)) and digest != _digest(folder / name):
            (waiting / name).parent.mkdir(parents=True, exist_ok=True)
            with suppress(FileNotFoundError):
                shutil.copy2(fleet_folder / name, waiting / name)
                sync(waiting / name)
                result.files, result.bytes = result.files + 1, result.bytes + (waiting / name).stat().st_size
            digest = _digest(waiting / name)
        if digest:
            digests[name] = [digest]
    both = {name: [*mark.files.get(name, ()), *digests.get(name, ())] for name in (*mark.files, *digests)}
    Mark(id=mark.id, files=both).write(folder)
    # A run's record says that it is whole, so that goes first and comes last.
    for name in sorted(mark.files.keys() - digests.keys(), key=lambda name: not name.endswith("run.json")):
        (folder / name).unlink(missing_ok=True)
        with suppress(OSError):
            os.removedirs((folder / name).parent)
    for name in sorted(digests, key=lambda name: name.endswith(("run.json", "fleet.json"))):
        if (waiting / name).exists():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (waiting / name).replace(folder / name)
            sync((folder / name).parent)
    Mark(id=mark.id, files=digests).write(folder)


def _exchange_stores(folder: Path) -> None:
    """Put the next store in the previous one's place. Between the two steps, `open_storage` finds the previous one."""
    if (folder / "store").exists():
        remove_folder(folder / PREVIOUS_STORE)
        (folder / "store").rename(folder / PREVIOUS_STORE)
    (folder / NEXT_STORE).rename(folder / "store")
    sync(folder)
    drop_leftovers(folder)


def _files_of(folder: Path, *, apart_from: Path | None = None) -> Iterator[str]:
    """Yield the names of a fleet's files outside its store, without locks and files that are being written."""
    seen = {apart_from}

    def walk(parent: Path) -> Iterator[Path]:
        seen.add(parent.resolve())
        with suppress(FileNotFoundError):
            for path in sorted(parent.iterdir()):
                if parent == folder and path.name in _NOT_COPIED:
                    continue
                if path.is_dir() and path.resolve() not in seen:
                    yield from walk(path)
                elif path.is_file() and path.name != "lock" and path.suffix not in (".lock", PARTIAL_SUFFIX):
                    yield path

    return (str(path.relative_to(folder)) for path in walk(folder))


def _digest(path: Path) -> str | None:
    with suppress(FileNotFoundError), path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
    return None
