"""Running totals of the store, in little memory. Each look reads only what has arrived since the last."""

from collections import Counter, defaultdict, deque
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from mixres_ingest.store.store import IMPORTED, Store
from mixres_ingest.store.timelines import Timelines
from mixres_shared.stream import Stream

RECENT = 20
_SUMMARY = ["device", "definition", "subject", "label", "time", "length", "resolution", "wire_bytes"]
_PREDICTION = [
    "time",
    "received",
    "device",
    "stream",
    "recording",
    "start",
    "prediction",
    "confidence",
    "release",
    "resolution",
]


class Totals:
    """Counts of the store's summaries, predictions and bytes, with its latest predictions."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._timelines = Timelines(store.labels)
        self._begin()

    def catch_up(self) -> None:
        """Add what has arrived since the last call. After a new diary or an erasure, count everything again."""
        store = self._store
        if store.labels.log.refresh() != self._timelines.version:  # a diary may change any window's label
            self._timelines = Timelines(store.labels)
            self._begin()
        if not self._read_new():  # rows have been erased
            self._begin()
            self._read_new()

    def saving(self) -> tuple[int, int]:
        """Return the bytes that devices' windows would take at 16 bits, and the wire bytes of their summaries."""
        raw: Counter[tuple[str, str, bool]] = Counter()
        for (device, stream, resolution), size in self._raw_bytes.items():
            raw[device, stream, resolution == "full"] += size
        # A window at full resolution may be a second copy of one, so where there are both, only one kind counts.
        once = sum(
            max(raw[device, stream, True], raw[device, stream, False]) for device, stream in {key[:2] for key in raw}
        )
        return once, sum(self.wire_bytes.values())

    def _begin(self) -> None:
        self.cells: defaultdict[str, Counter[tuple[str | None, str]]] = defaultdict(Counter)
        """Summaries by stream, then by label and resolution."""
        self.summaries, self.predictions, self.wire_bytes = Counter[str](), Counter[str](), Counter[str]()
        """By device."""
        self.recent: deque[dict[str, Any]] = deque(maxlen=RECENT)
        self._raw_bytes: Counter[tuple[str, str, str]] = Counter()
        self._versions = {"summaries": 0, "predictions": 0}

    def _read_new(self) -> bool:
        """Returns whether the totals add up to the store's."""
        store, adds_up = self._store, True
        for table, columns, take, counts in (
            (store.summaries, _SUMMARY, self._take_summaries, self.summaries),
            (store.predictions, _PREDICTION, self._take_predictions, self.predictions),
        ):
            version = table.log.refresh()
            expected = sum(file.rows for file in table.log.files())
            for rows in table.scan(columns, after=self._versions[table.name], version=version):
                take(rows)
            self._versions[table.name] = version
            adds_up &= counts.total() == expected
        return adds_up

    def _take_summaries(self, piece: pa.Table) -> None:
        piece = piece.set_column(_SUMMARY.index("subject"), "subject", self._timelines.subjects(piece))
        for text in piece["definition"].unique().dictionary_decode().to_pylist():
            stream, rows = Stream.model_validate_json(text), piece.filter(pc.field("definition") == text)
            rows = rows.set_column(
                _SUMMARY.index("label"), "label", self._timelines.labels(rows, stream.name, stream.rate_hz)
            )
            sums = [([], "count_all"), ("length", "sum"), ("wire_bytes", "sum")]
            for group in rows.group_by(["device", "label", "resolution"]).aggregate(sums).to_pylist():
                device, resolution = group["device"], group["resolution"]
                self.cells[stream.name][group["label"], resolution] += group["count_all"]
                self.summaries[device] += group["count_all"]
                self.wire_bytes[device] += group["wire_bytes_sum"]
                if device != IMPORTED:
                    self._raw_bytes[device, stream.name, resolution] += 2 * len(stream.channels) * group["length_sum"]

    def _take_predictions(self, rows: pa.Table) -> None:
        for each in rows["device"].value_counts().to_pylist():
            self.predictions[each["values"]] += each["counts"]
        newest = [
            *self.recent,
            *rows.sort_by([("received", "ascending"), ("start", "ascending")])[-RECENT:].to_pylist(),
        ]
        self.recent = deque(newest, maxlen=RECENT)
