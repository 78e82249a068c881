"""Which of a stream's summaries a dataset takes."""

import unicodedata
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass, fields, replace
from datetime import UTC, date, datetime, time, tzinfo
from typing import Any, Self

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
        listed = [values] if isinstance(values, str) and values else list(values)
        return [unicodedata.normalize("NFC", each) for each in listed] if name == "subjects" else listed

    def with_days_in(self, zone: tzinfo) -> Self:
        """Return this selection with a bare day in `since` or `until` taken as that zone's midnight, and not UTC's."""

        def placed(given: datetime | str | None) -> datetime | str | None:
            if isinstance(given, str):
                with suppress(ValueError):
                    return datetime.combine(date.fromisoformat(given), time(), zone)
            return given

        return replace(self, since=placed(self.since), until=placed(self.until))

    def condition(self, *, of_totals: bool = False) -> tuple[str, dict[str, Any]]:
        """Return an SQL condition for every field but `resolutions`, and the values of its parameters.

        With `of_totals`, it is true for each row of the store's totals that may count a selected window.
        """
        clauses, values = ["true"], dict[str, Any]()
        for column in ("device", "subject", "label"):
            if names := self.given(f"{column}s"):
                clauses.append(f"list_contains(${column}s, {column})")
                values[f"{column}s"] = names
        if self.since:
            clauses.append("end_us >= epoch_us($since)" if of_totals else "time >= $since")
            values["since"] = parse_moment(self.since)
        if self.until:
            clauses.append("first_us < epoch_us($until)" if of_totals else "time < $until")
            values["until"] = parse_moment(self.until)
        return " AND ".join(clauses), values

    def check(self, column: str, known: Collection[str]) -> list[str]:
        """Return the selected values of a column, such as "label". Raise MixresError for one that is not `known`."""
        values = self.given(f"{column}s")
        if column == "resolution":
            values = [each for text in values for each in _matching(text, known)]
        if values:
            Pick(column, tuple(values)).check([{column: None}, *({column: each} for each in known)])
        return values

    def takes_nothing(self) -> MixresError:
        """Return the error to raise if no window is selected."""
        return MixresError(
            f"No window fits the whole selection: {self.describe()}. `ingest status` shows what is there."
        )

    def describe(self) -> dict[str, object]:
        """Return the fields that were given, as data that JSON can hold."""
        given = {each.name: value for each in fields(self) if (value := getattr(self, each.name))}
        return {name: str(value) if isinstance(value, str | datetime) else list(value) for name, value in given.items()}


def _matching(text: str, known: Collection[str]) -> list[str]:
    wanted = parse_resolution(text)
    if wanted.lacks_codebook:
        return [each for each in known if f"{each}/".startswith(f"{wanted}/")] or [str(wanted)]
    if "@" in text or text == "full":
        return [str(wanted)]
    return [each for each in known if parse_resolution(each).method == wanted.method] or [str(wanted.method)]


def parse_moment(given: datetime | str) -> datetime:
    """Read a time with its zone, or a bare day, which is taken as midnight in UTC."""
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
    return moment
