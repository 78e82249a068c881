"""`ingest import`: recordings that the user already holds, straight into the store."""

import os
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

import pyarrow as pa

from mixres_ingest.store.erasures import Erasures
from mixres_ingest.store.storage import FleetLocation, open_storage
from mixres_ingest.store.store import IMPORTED, Sender, Store, stored_rows
from mixres_shared.disk import locked
from mixres_shared.errors import MixresError
from mixres_shared.recordings import ReadOptions
from mixres_shared.recordings.collection import Entry, find_recordings, split_recordings
from mixres_shared.signal.resolution import Resolution, Summary, parse_resolution
from mixres_shared.stream import Stream
from mixres_shared.terminal import track
from mixres_shared.windowing.settings import StreamSettings
from mixres_shared.windowing.windower import WarningLog, Windower, infer_stream, open_capture
from mixres_shared.wire.batch import summary_rows

_COMMIT_VALUES = 8_000_000


@dataclass
class ImportResult:
    """What an import added to a stream, and what it left out."""

    stream: str
    recordings: int = 0
    windows: int = 0
    already_stored: int = 0
    """Windows that an earlier import had added, or another file with the same content."""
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

    Importing again adds only what is new, so a run that was cut short can be repeated. A file that cannot be read does
    not stop the others, and is named in the result's `problems`.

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
    store = Store(open_storage(fleet.folder))
    settings = StreamSettings.from_flags(window_seconds=window_seconds, hop_seconds=hop_seconds)
    suggested = infer_stream(entries, options, settings, stream)
    definition = _continue_stream(store, suggested, window_given=window_seconds is not None)
    reduce_to.shape(definition)
    with locked(fleet.folder / "import.lock"):
        importer = _Importer(store, Windower(definition, settings), options, reduce_to)
        importer.add(split.test, held_out=True)  # first, so that a file that is on both sides is held out
        importer.add(split.full if full else split.rest, held_out=False)
    return importer.result


def _continue_stream(store: Store, suggested: Stream, *, window_given: bool) -> Stream:
    """The stream of that name in the store, if there is one: new recordings are fitted to it."""
    known = [stream for stream in store.definitions().values() if stream.name == suggested.name]
    if not known:
        return suggested
    for stream in sorted(known, key=lambda each: not each.matches(suggested)):
        if not window_given or abs(stream.window_seconds - suggested.window_seconds) <= 0.02 * stream.window_seconds:
            return stream
    raise MixresError(
        f"The store's stream '{suggested.name}' has {known[0]}. Leave out --window, or name a new --stream."
    )


class _Importer:
    def __init__(self, store: Store, windower: Windower, options: ReadOptions, resolution: Resolution) -> None:
        self._store = store
        self._windower = windower
        self._options = options
        self._warnings = WarningLog()
        self._resolution = resolution
        self._stream = windower.stream
        self.result = ImportResult(self._stream.name)
        self._erasures = Erasures(store)
        ours = {"device": [IMPORTED], "definition": [self._stream.model_dump_json()]}
        rows = store.summaries.read(["recording", "start", "resolution", "label", "subject", "time", "held_out"], ours)
        self._stored: dict[tuple[int, int, str], tuple[str | int | None, ...]] = {}
        """For each summary: its latest label, subject and time, and whether it is held out."""
        rows = rows.set_column(rows.column_names.index("time"), "time", rows["time"].cast(pa.int64()))
        for recording, start, text, label, subject, time, held_out in zip(*rows.to_pydict().values(), strict=True):
            self._stored[recording, start, text] = (label, subject, time, held_out)
        self._seen: set[tuple[int, int, str]] = set()

    def add(self, entries: list[Entry], *, held_out: bool) -> None:
        waiting: list[Summary] = []
        values = 0
        for summary in self._summaries(entries):
            origin = summary.origin
            key = (origin.recording, origin.start, str(summary.resolution))
            news = (origin.label, origin.subject, origin.time_us, held_out)
            # A window is stored again only to add or correct something. Of two copies of a file, the first counts.
            is_known = key in self._stored and all(
                not new or new == old for new, old in zip(news, self._stored[key], strict=True)
            )
            is_copy = key in self._seen
            self._seen.add(key)
            if is_known or is_copy:
                self.result.already_stored += 1
                continue
            waiting.append(summary)
            values += summary.quantised.codes.size + 100
            if values > _COMMIT_VALUES:
                self._commit(waiting, held_out)
                waiting, values = [], 0
        if waiting:
            self._commit(waiting, held_out)

    def _summaries(self, entries: list[Entry]) -> Iterator[Summary]:
        for entry in track(entries, "Importing"):
            try:
                capture = open_capture(entry, self._options)
                for windows in self._windower.windows(capture):
                    yield from self._resolution.summarise(windows, self._stream)
                self._warnings.log(capture.recording)
                self.result.recordings += 1
            except MixresError as error:
                self.result.problems.append(str(error))

    def _commit(self, summaries: list[Summary], held_out: bool) -> None:
        def without_erased(rows: pa.Table) -> pa.Table:
            self._erasures.refresh()
            return self._erasures.without(rows)

        senders = [Sender(IMPORTED, len(summaries))]
        rows = stored_rows("summaries", pa.table(summary_rows(summaries)), self._stream, senders, held_out=held_out)
        added = len(self._store.summaries.append(rows, without_erased))
        self.result.windows += added
        self.result.erased += len(summaries) - added
