"""`ingest import`: recordings that the user already holds, straight into the store."""

import math
import os
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

import pyarrow as pa

from mixres_ingest.datasets.catalogue import Catalogue
from mixres_ingest.datasets.imported import SIGHTED, EarlierImports, ImportedRecording, checksum, spans_of
from mixres_ingest.keeping.erasure import finish_erasures
from mixres_ingest.store.erasures import Erasures
from mixres_ingest.store.migration import open_store
from mixres_ingest.store.snapshot import Snapshot, take_snapshot
from mixres_ingest.store.storage import FleetLocation
from mixres_ingest.store.store import IMPORTED, Sender, conform, label_spans, stored_rows
from mixres_ingest.store.table import Table
from mixres_ingest.store.upkeep import Upkeep
from mixres_shared.annotation import LABEL, Annotation
from mixres_shared.disk import locked
from mixres_shared.errors import MixresError
from mixres_shared.recordings import ReadOptions
from mixres_shared.recordings.collection import Entry, find_recordings, split_recordings
from mixres_shared.recordings.identity import Sighted, identify
from mixres_shared.signal.resolution import Resolution, Summary, parse_resolution
from mixres_shared.stream import Origin, Stream
from mixres_shared.terminal import track
from mixres_shared.windowing.settings import StreamSettings
from mixres_shared.windowing.windower import Capture, WarningLog, Windower, infer_stream, open_capture
from mixres_shared.wire.batch import annotation_rows, summary_rows

_COMMIT_VALUES = 8_000_000


@dataclass
class ImportResult:
    """What an import added to a stream, and what it left out."""

    stream: str
    recordings: int = 0
    windows: int = 0
    already_stored: int = 0
    """Windows that an earlier import had added, or another file with the same content."""
    annotations: int = 0
    """The labels, intervals and events that were added or corrected."""
    replaced: int = 0
    """Summaries that an earlier import had read in another way, and that no longer count."""
    erased: int = 0
    """Windows that were left out, as their subject was erased."""
    problems: list[str] = field(default_factory=list)
    """One message for each file that could not be read to its end."""


def import_recordings(
    fleet: FleetLocation,
    data: str | os.PathLike[str],
    *,
    pattern: str | None = None,
    stream: str | None = None,
    rate_hz: float | None = None,
    window_seconds: float | None = None,
    hop_seconds: float | None = None,
    resolution: str = "full",
    full: str | None = None,
    test: str | None = None,
    time_column: str | None = None,
    time_unit: str | None = None,
    label_column: str | None = None,
    decimal: str | None = None,
    timezone: str | None = None,
    labels: str | None = None,
    target: str | None = None,
) -> ImportResult:
    """Add a recording, or a folder of them, to a `Fleet`'s store. Return counts of what was added and left out.

    Importing again adds only what is new, so a run that was cut short can be repeated. If other options now read a file
    differently, its windows replace the earlier ones. A file that cannot be read does not stop the others, and is named
    in the result's `problems`.

    `pattern` names the fields in each path. `test`, such as "subject=1,2", marks recordings as held out, so that no fit
    trains on them. With `full`, only the recordings that it or `test` picks are added. The other keywords mean what the
    flags of `ingest import` do.

    >>> from mixres_ingest import Fleet, import_recordings
    >>> result = import_recordings(Fleet("study"), "recordings", pattern="{subject}/{label}_{bout}.csv", rate_hz=50)
    >>> result.stream, result.recordings, result.windows
    ('sensor', 4, 48)
    """
    reduce_to = parse_resolution(resolution)
    entries = find_recordings(Path(data), pattern, labels)
    split = split_recordings(entries, full=full, test=test)
    options = ReadOptions(rate_hz, time_column, time_unit, label_column, decimal, timezone, labels, target)
    settings = StreamSettings.from_flags(window_seconds=window_seconds, hop_seconds=hop_seconds)
    suggested, store = infer_stream(entries, options, settings, stream), open_store(fleet.folder)
    finish_erasures(fleet.folder, store)
    with locked(fleet.folder / "import.lock"):
        snapshot = take_snapshot(store)
        earlier = EarlierImports(snapshot, suggested.name)
        chosen = [*split.test, *(split.full if full else split.rest)]
        definition = _choose_stream(snapshot, suggested, settings, _recordings(chosen, options, earlier))
        reduce_to.shape(definition)
        importer = _Importer(snapshot, earlier, Windower(definition, settings), options, reduce_to)
        importer.add(split.test, held_out=True)  # first, so that a file that is on both sides is held out
        importer.add(chosen[len(split.test) :], held_out=False)
        Upkeep(store).finish()
    return importer.result


def _recordings(entries: list[Entry], options: ReadOptions, earlier: EarlierImports) -> Iterator[int]:
    for entry in entries:
        with suppress(MixresError):  # it is reported when it is read
            yield identify(entry, options, earlier.sighted.__getitem__).recording


def _choose_stream(
    snapshot: Snapshot, suggested: Stream, settings: StreamSettings, recordings: Iterator[int]
) -> Stream:
    """Return the store's stream of that name, so that new recordings are fitted to it, or else the suggested one.

    A stream that holds nothing but these very `recordings` is defined anew, since the import corrects it.
    """
    known = [each for each in Catalogue(snapshot).streams.values() if each.stream.name == suggested.name]
    if not known:
        return suggested
    fitting = [
        each.stream
        for each in sorted(known, key=lambda each: not each.stream.matches(suggested))
        if not settings.window_seconds
        or math.isclose(each.stream.window_seconds, suggested.window_seconds, rel_tol=0.02)
    ]
    is_alike = fitting and (fitting[0].rate_hz, fitting[0].channels) == (suggested.rate_hz, suggested.channels)
    if not is_alike:
        query = (
            "SELECT DISTINCT if(sender = $imported, recording, NULL) FROM totals WHERE copies > 0 AND stream = $name"
        )
        held = set(snapshot.sql.column(query, imported=IMPORTED, name=suggested.name))
        if None not in held and held <= set(recordings):
            return suggested
    if not fitting:
        raise MixresError(
            f"The store's stream '{suggested.name}' has {known[0].stream}. Leave out --window, or name a new --stream."
        )
    return settings.with_hop(fitting[0]) if settings.hop_seconds else fitting[0]


class _Importer:
    """Reads recordings, and stores what the store lacks of them, in commits of a bounded size."""

    def __init__(
        self,
        snapshot: Snapshot,
        earlier: EarlierImports,
        windower: Windower,
        options: ReadOptions,
        resolution: Resolution,
    ) -> None:
        self._store, self._earlier, self._windower, self._options = snapshot.store, earlier, windower, options
        self._resolution, self._stream = resolution, windower.stream
        self.result = ImportResult(self._stream.name)
        self._erasures, self._warnings = Erasures(self._store), WarningLog()
        self._windows_of: dict[str, int] = {}
        """The number of windows in each file that this import has read, by the file's digest."""
        self._sighted: list[Sighted] = []
        self._summaries: list[tuple[Summary, int, bool]] = []
        """The summaries that await a commit, each with its edition and whether it is held out."""
        self._annotations: list[tuple[Annotation, int]] = []
        self._values = 0

    def add(self, entries: list[Entry], *, held_out: bool) -> None:
        """Import some files, and note those that cannot be read in the result."""
        for entry in track(entries, "Importing"):
            try:
                capture = open_capture(entry, self._options, self._earlier.sighted.__getitem__)
                assert capture.sighted is not None
                if capture.sighted not in (versions := self._earlier.sighted[capture.sighted.key]):
                    versions.append(capture.sighted)
                    self._sighted.append(capture.sighted)
                # Of two files with the same content, the first counts.
                if (content := capture.sighted.file_digest) in self._windows_of:
                    self.result.already_stored += self._windows_of[content]
                else:
                    self._windows_of[content] = self._add_recording(capture, held_out=held_out)
                self._warnings.log(capture.recording)
                self.result.recordings += 1
            except MixresError as error:
                self.result.problems.append(str(error))
        self._commit()

    def _add_recording(self, capture: Capture, *, held_out: bool) -> int:
        """Add what is new of one recording, and return its number of windows."""
        stored = self._earlier.recording(capture.identity)
        subject = stored.subject
        if subject and "subject" not in capture.fields:
            capture = replace(capture, fields={"subject": subject, **capture.fields})
        if is_misread := bool(stored.summaries) and not self._reads_as_before(capture, stored):
            held_out |= any(each.held_out for each in stored.summaries.values())
            self.result.replaced += len(stored.summaries)
            stored = replace(stored, edition=stored.next_edition, summaries={})
        labelled, count = list[Origin](), 0
        for windows in self._windower.windows(capture):
            for summary in self._resolution.summarise(windows, self._stream):
                labelled += [origin] if (origin := summary.origin).label else []
                count += 1
                if stored.has(summary, held_out=held_out):
                    self.result.already_stored += 1
                    continue
                self._summaries.append((replace(summary, origin=replace(origin, label=None)), stored.edition, held_out))
                self._values += summary.quantised.codes.size + 100
                if self._values > _COMMIT_VALUES:
                    self._commit()
        is_renamed = capture.fields.get("subject", subject) != subject
        self._add_annotations(capture, stored, _label_annotations(labelled), clears=is_misread, is_renamed=is_renamed)
        return count

    def _add_annotations(
        self, capture: Capture, stored: ImportedRecording, labels: list[Annotation], *, clears: bool, is_renamed: bool
    ) -> None:
        """Add a new edition of each target that has changed. With `clears`, a target that is now absent has changed."""
        targets: dict[str, list[Annotation]] = {target: [] for target in stored.annotations if clears}
        targets |= {LABEL: labels} if labels else {}
        if capture.intervals is not None:
            targets[capture.intervals.target] = capture.annotations(self._stream)
        nothing = Origin(capture.identity, 0, 0, subject=capture.fields.get("subject"))
        for target, own in targets.items():
            is_changed = spans_of(pa.table(annotation_rows(own))) != stored.annotations.get(target, set())
            if is_changed or clears or (is_renamed and own):
                edition = stored.next_edition if target in stored.annotations else 0
                self._annotations += [(each, edition) for each in own or [Annotation(nothing, None, target)]]
                self._values += 100 * len(own)

    def _reads_as_before(self, capture: Capture, stored: ImportedRecording) -> bool:
        """Return whether the file, as it is read now, gives the windows that the store has of it.

        If the file has grown or shrunk, its last window may differ, and either may have windows beyond the other's.
        """
        definitions = self._store.definitions()
        if any(
            definitions[key].form != self._stream.form
            for key in {each.definition for each in stored.summaries.values()}
        ):
            return False
        finest = sorted(
            stored.summaries.values(), key=lambda each: parse_resolution(each.resolution).fineness(self._stream)
        )
        unmatched = {each.start: each for each in finest}
        versions = self._earlier.sighted[capture.sighted.key] if capture.sighted else []
        has_other_length = sum(each.recording == capture.identity for each in versions) > 1
        last = -1
        for window in (each for windows in self._windower.windows(capture) for each in windows):
            last, old = window.origin.start, unmatched.pop(window.origin.start, None)
            if old and not (has_other_length and old.length != window.origin.length):
                (summary,) = parse_resolution(old.resolution).summarise([window], self._stream)
                if checksum(summary.quantised) != old.checksum:
                    return False
        return all(has_other_length and start > last for start in unmatched)

    def _commit(self) -> None:
        """Store what is waiting. Annotations go first, so that no window is seen before its label."""
        store, summaries, annotations = self._store, self._summaries, self._annotations
        if summaries or annotations:
            store.define(self._stream)
        if self._sighted and (summaries or annotations or self.result.already_stored):
            store.add_records(SIGHTED, *(each.model_dump_json() for each in self._sighted))
        self._summaries, self._annotations, self._sighted, self._values = [], [], [], 0
        if annotations:
            rows = pa.table(annotation_rows([each for each, _ in annotations]))
            rows = stored_rows("annotations", rows, self._stream, [Sender(IMPORTED, len(rows))])["annotations"]
            self.result.annotations += self._append(store.annotations, rows, edition=[each for _, each in annotations])
        if summaries:
            own, editions, held_out = zip(*summaries, strict=True)
            rows = stored_rows("summaries", pa.table(summary_rows(own)), self._stream, [Sender(IMPORTED, len(own))])
            added = self._append(store.summaries, rows["summaries"], edition=editions, held_out=held_out)
            self.result.windows += added
            self.result.erased += len(summaries) - added

    def _append(self, table: Table, rows: pa.Table, **columns: Sequence[object]) -> int:
        """Commit rows with some of their columns replaced, and return how many were not of anyone erased."""

        def without_erased(rows: pa.Table) -> pa.Table:
            self._erasures.refresh()
            return self._erasures.without(rows)

        given = {name: rows[name] for name in rows.column_names} | {
            name: pa.array(each) for name, each in columns.items()
        }
        return len(table.append(conform(pa.table(given), table.schema), without_erased))


def _label_annotations(windows: list[Origin]) -> list[Annotation]:
    """Return an annotation for each run of one recording's windows that have the same label."""
    if not windows:
        return []
    columns = {name: [getattr(each, name) for each in windows] for name in ("start", "length", "label")}
    spans = label_spans(pa.table(columns | {"index": range(len(windows))}))
    return [
        Annotation(replace(windows[index], length=length), windows[index].label)
        for index, length in zip(spans["index"].to_pylist(), spans["length"].to_pylist(), strict=True)
    ]
