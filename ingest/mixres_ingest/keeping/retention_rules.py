"""The rules that say how long each resolution is kept. The store's last record of them is the one in force."""

import re
from collections.abc import Mapping, Sequence

from pydantic import BaseModel, TypeAdapter

from mixres_ingest.store.store import Store
from mixres_shared.amounts import parse_seconds
from mixres_shared.errors import MixresError
from mixres_shared.signal.resolution import parse_resolution

FOREVER = "forever"
SUMMARIES = "summaries"
"""This stands for every resolution but `full`."""


class Rule(BaseModel, frozen=True):
    """How long summaries are kept after they have arrived in the store."""

    resolution: str
    """A resolution, a method without its quantiser, or `SUMMARIES`."""
    keep: str
    """A duration such as "30d", or `FOREVER`."""
    stream: str | None = None
    imported: bool = False
    """Whether imported recordings expire too."""

    @property
    def seconds(self) -> float:
        """How long it keeps them, which may be infinitely long."""
        return float("inf") if self.keep == FOREVER else parse_seconds(self.keep)

    @property
    def precedence(self) -> tuple[bool, bool, bool]:
        """The narrowest rule wins: one stream's before any other, and then that of the narrowest resolution."""
        return self.stream is not None, "@" in self.resolution, self.resolution != SUMMARIES

    def takes(self, resolution: str) -> bool:
        """Return whether the rule is about a resolution, or about all that another rule's `resolution` stands for."""
        if self.resolution == SUMMARIES:
            return resolution != "full"
        if resolution.startswith(f"{self.resolution}/"):  # `fit` without a codebook stands for it with any
            return True
        return self.resolution == resolution or "full" != self.resolution == resolution.partition("@")[0]


_RULES = TypeAdapter(list[Rule])


def read_rules(store: Store) -> list[Rule]:
    """Return the rules in force."""
    records = store.records("retention")
    return _RULES.validate_json(records[-1]["document"]) if records else []


def write_rules(store: Store, rules: list[Rule]) -> None:
    """Make these the rules in force."""
    store.add_records("retention", _RULES.dump_json(rules).decode())


def rule_for(rules: Sequence[Rule], stream: str, resolution: str) -> Rule | None:
    """Return the rule by which a stream's summaries of one resolution expire, or None if they never do."""
    fitting = (each for each in rules if each.stream in (None, stream) and each.takes(resolution))
    rule = max(fitting, key=lambda each: each.precedence, default=None)
    return rule if rule and rule.keep != FOREVER else None


def changed_rules(rules: Sequence[Rule], keep: Mapping[str, str], stream: str | None, *, imported: bool) -> list[Rule]:
    """Return the rules with a user's changes. One that says `FOREVER` stays only as an exception to a wider one."""
    merged = {(each.stream, each.resolution): each for each in rules}
    for text, given in keep.items():
        resolution, duration = _resolution(text.strip().lower()), str(given).strip().lower()
        if duration != FOREVER and not (re.fullmatch(r"[0-9].*[a-z]", duration) and parse_seconds(duration)):
            raise MixresError(f"Write how long to keep {resolution} like 30d or 12h, or as forever, not {given!r}.")
        merged[stream, resolution] = Rule(resolution=resolution, keep=duration, stream=stream, imported=imported)

    def is_exception(rule: Rule) -> bool:
        return any(
            other.keep != FOREVER
            and other.precedence < rule.precedence
            and other.stream in (None, rule.stream)
            and (other.takes(rule.resolution) or rule.takes(other.resolution))
            for other in merged.values()
        )

    return [each for each in merged.values() if each.keep != FOREVER or is_exception(each)]


def _resolution(text: str) -> str:
    if text == SUMMARIES:
        return text
    resolution = parse_resolution(text)
    return str(resolution if "@" in text or text == "full" else resolution.method)
