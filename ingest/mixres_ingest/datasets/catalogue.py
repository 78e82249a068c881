"""The store's streams, and what is known of each one's rows once diaries are applied."""

import hashlib
import re
from collections import defaultdict
from dataclasses import dataclass

import pyarrow as pa

from mixres_ingest.store.store import Store
from mixres_ingest.store.timelines import Timelines
from mixres_shared.errors import MixresError
from mixres_shared.stream import Stream

_DESCRIBING = ["device", "recording", "start", "length", "time", "subject", "label", "resolution"]


@dataclass(frozen=True)
class StoredStream:
    """One form of a stream, with the definitions under which the store holds it."""

    stream: Stream
    definitions: list[str]
    """The stored texts that are this stream. They differ only in which units they state."""


class Catalogue:
    """The store's streams at one version, by default the latest.

    A version is written like "12.3": the version of the summaries table, a point, and that of the labels table.
    """

    def __init__(self, store: Store, version: str | None = None) -> None:
        self.store = store
        # Labels first: a diary may be about windows that came just before it.
        latest_labels, latest = store.labels.log.refresh(), store.summaries.log.refresh()
        match = re.fullmatch(r"([0-9]{1,18})\.([0-9]{1,18})", str(version or f"{latest}.{latest_labels}"))
        if not match or int(match[1]) > latest or int(match[2]) > latest_labels:
            raise MixresError(f"The store has no version {version!r}. Its latest is {latest}.{latest_labels}.")
        self.version, self.summaries_version = match[0], int(match[1])
        self.timelines = Timelines(store.labels, int(match[2]))
        self.streams = _group(store.definitions(self.summaries_version))

    def rows(self, stored: StoredStream, *more_columns: str) -> pa.Table:
        """Return every summary of a stream without its values, in the store's order, with diaries applied."""
        where = {"definition": stored.definitions}
        rows = self.store.summaries.read([*_DESCRIBING, *more_columns], where, version=self.summaries_version)
        rows = rows.set_column(_DESCRIBING.index("subject"), "subject", self.timelines.subjects(rows))
        labels = self.timelines.labels(rows, stored.stream.name, stored.stream.rate_hz)
        return rows.set_column(_DESCRIBING.index("label"), "label", labels)

    def choose(self, name: str | None) -> StoredStream:
        """Return the stream with this name, or the only one if `name` is None. Otherwise raise MixresError."""
        if not self.streams:
            raise MixresError(
                f"The store {self.store.storage} is empty. Add recordings with `ingest import`, "
                "or let devices send to `ingest serve`. By default a live one sends every 5 minutes."
            )
        fitting = [key for key in self.streams if name in (None, key, key.partition("@")[0])]
        if not fitting and name:  # a stream that had to be told from another, before that one was erased
            fitting = [key for key, each in self.streams.items() if name in map(_long_name, each.definitions)]
        if len(fitting) == 1:
            return self.streams[fitting[0]]
        choices = "; ".join(f"{key} ({self.streams[key].stream})" for key in fitting or self.streams)
        problem = "The store holds several streams" if fitting else f"The store has no stream '{name}'"
        raise MixresError(f"{problem}. Choose one with --stream: {choices}.")


def _group(definitions: dict[str, Stream]) -> dict[str, StoredStream]:
    """A stream whose channels, rate or window have changed is `name@id`, once for each form."""
    forms: defaultdict[str, list[StoredStream]] = defaultdict(list)
    for text, stream in sorted(definitions.items(), key=lambda pair: (-sum(map(bool, pair[1].units)), pair[0])):
        if form := next((each for each in forms[stream.name] if each.stream.matches(stream)), None):
            form.definitions.append(text)
        else:
            forms[stream.name].append(StoredStream(stream, [text]))
    return {
        _long_name(form.definitions[0]) if len(own) > 1 else name: form
        for name, own in sorted(forms.items())
        for form in own
    }


def _long_name(definition: str) -> str:
    return f"{Stream.model_validate_json(definition).name}@{hashlib.sha256(definition.encode()).hexdigest()[:6]}"
