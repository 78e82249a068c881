"""Picks recordings or windows by a field of their path, as `--test subject=1,2` does."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Self

from mixres_shared.errors import MixresError


@dataclass(frozen=True)
class Pick:
    """A condition that a field has one of some values. Call it on a recording's fields to test them."""

    field: str
    values: tuple[str, ...]

    @classmethod
    def parse(cls, text: str) -> Self:
        """Read a pick that is written as FIELD=A,B."""
        field, _, values = text.partition("=")
        pick = cls(field.strip(), tuple(filter(None, map(str.strip, values.split(",")))))
        if not pick.field or not pick.values:
            raise MixresError(f"Cannot read {text!r}; write FIELD=A,B, as in subject=1,2.")
        return pick

    def __str__(self) -> str:
        return f"{self.field}={','.join(self.values)}"

    def __call__(self, fields: Mapping[str, str | None]) -> bool:
        return fields.get(self.field) in self.values

    def check(self, all_fields: Iterable[Mapping[str, str | None]]) -> Self:
        """Return the pick, or raise MixresError if its field or a value never occurs, which is nearly always a typo."""
        pairs = {pair for fields in all_fields for pair in fields.items()}
        names = {name for name, _ in pairs}
        known = {value for name, value in pairs if name == self.field and value is not None}
        if self.field not in names:
            raise MixresError(f"{self}: there is no field '{self.field}', only {_listed(names)}.")
        if unknown := set(self.values) - known:
            raise MixresError(f"{self}: nothing has {self.field} {_listed(unknown)}. There are {_listed(known)}.")
        return self


def natural_order(text: str) -> tuple[str, str]:
    """Return a sort key that puts 2 before 10, and pi-2 before pi-10."""
    return re.sub(r"[0-9]+", lambda digits: digits[0].zfill(20), text), text


def _listed(values: set[str]) -> str:
    ordered = sorted(values, key=natural_order)
    return ", ".join(ordered[:30]) + (", …" if len(ordered) > 30 else "")
