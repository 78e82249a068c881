"""FIELD=A,B: picking recordings or windows by a field of their path."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Self

from mixres_shared.errors import MixresError


@dataclass(frozen=True)
class Pick:
    field: str
    values: tuple[str, ...]

    @classmethod
    def parse(cls, text: str) -> Self:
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
        """Refuse a field or a value that picks nothing, since that is nearly always a typo."""
        names: set[str] = set()
        known: set[str] = set()
        for fields in all_fields:
            names.update(fields)
            if (value := fields.get(self.field)) is not None:
                known.add(value)
        if self.field not in names:
            raise MixresError(f"{self}: there is no field '{self.field}', only {_some(names)}.")
        if unknown := set(self.values) - known:
            raise MixresError(f"{self}: nothing has {self.field} {_some(unknown)}. There are {_some(known)}.")
        return self


def natural_order(text: str) -> tuple[str, str]:
    """A sort key that puts 2 before 10, and pi-2 before pi-10."""
    return re.sub(r"[0-9]+", lambda digits: digits[0].zfill(20), text), text


def _some(values: set[str]) -> str:
    ordered = sorted(values, key=natural_order)
    return ", ".join(ordered[:30]) + (", …" if len(ordered) > 30 else "")
