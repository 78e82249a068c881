"""Which of a stream's summaries a dataset takes."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, fields, replace
from datetime import UTC, date, datetime, time, tzinfo
from typing import Self

import pyarrow as pa
import pyarrow.compute as pc

from mixres_shared.errors import MixresError
from mixres_shared.picks import Pick
from mixres_shared.signal.resolution import parse_resolution


@dataclass(frozen=True, kw_only=True)
class Selection:
    """A choice of windows by device, subject, label, resolution and time. A field that is left out takes all.

    `since` and `until` are datetimes with a zone, or text such as "2024-01-31" or "2024-01-31T10:00+01:00". A window
    that has no time lies outside every span of time.

    >>> from mixres_ingest import Fleet, Selection
    >>> dataset = Fleet("fleet").dataset(selection=Selection(subjects=["1"]))
    >>> len(dataset.windows)
    24
    """

    devices: Sequence[str] = ()
    subjects: Sequence[str] = ()
    labels: Sequence[str] = ()
    resolutions: Sequence[str] = ()
    """A resolution that names no quantiser takes that method and size with any quantiser."""
    since: datetime | str | None = None
    until: datetime | str | None = None
    """Windows that start at this time are not taken."""

    def given(self, name: str) -> list[str]:
        """Return a field's values as a list, even if it was given as one string."""
        values = getattr(self, name)
        return [values] if isinstance(values, str) and values else list(values)

    def with_days_in(self, zone: tzinfo) -> Self:
        """Return this selection with a bare day in `since` or `until` taken as that zone's midnight, and not UTC's."""

        def placed(given: datetime | str | None) -> datetime | str | None:
            if isinstance(given, str):
                with suppress(ValueError):
                    return datetime.combine(date.fromisoformat(given), time(), zone)
            return given

        return replace(self, since=placed(self.since), until=placed(self.until))

    def condition(self) -> pc.Expression:
        """Return an Arrow filter for every field but `resolutions`."""
        kept = pc.scalar(True)
        for column in ("device", "subject", "label"):
            if values := self.given(f"{column}s"):
                kept &= pc.field(column).isin(values)
        if self.since:
            kept &= pc.field("time") >= parse_moment(self.since)
        if self.until:
            kept &= pc.field("time") < parse_moment(self.until)
        return kept

    def apply(self, rows: pa.Table) -> pa.Table:
        """Return the selected rows. Raise MixresError for a name that no row has, or if no row is left."""
        kept = self.condition()
        for column in ("device", "subject", "label", "resolution"):
            if values := self.given(f"{column}s"):
                known = rows[column].unique().drop_null().to_pylist()
                if column == "resolution":
                    values = [each for text in values for each in _matching(text, known)]
                    kept &= pc.field(column).isin(values)
                Pick(column, tuple(values)).check({column: each} for each in known or [None])
        if not len(rows := rows.filter(kept)):
            raise MixresError(
                f"No window fits the whole selection: {self.describe()}. `ingest status` shows what is there."
            )
        return rows

    def describe(self) -> dict[str, object]:
        """Return the fields that were given, as data that JSON can hold."""
        given = {each.name: value for each in fields(self) if (value := getattr(self, each.name))}
        return {name: str(value) if isinstance(value, str | datetime) else list(value) for name, value in given.items()}


def _matching(text: str, known: list[str]) -> list[str]:
    wanted = parse_resolution(text)
    if "@" in text or text == "full":
        return [str(wanted)]
    return [each for each in known if parse_resolution(each).method == wanted.method] or [str(wanted.method)]


def parse_moment(given: datetime | str) -> pa.Scalar:
    """Convert a time with its zone, or a bare day in UTC, to an Arrow timestamp."""
    try:
        moment = datetime.fromisoformat(given) if isinstance(given, str) else given
    except ValueError:
        moment = None
    if moment and isinstance(given, str) and len(given) <= len("2024-01-31"):
        moment = moment.replace(tzinfo=UTC)
    if moment is None or moment.tzinfo is None:
        raise MixresError(
            f"Write {str(given)!r} as a day in UTC, like 2024-01-31, or with its zone, like 2024-01-31T10:00+01:00."
        )
    return pa.scalar(moment, pa.timestamp("us", "UTC"))
