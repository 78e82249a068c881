"""A folder of recordings, and the pattern that names the fields in their paths."""

import hashlib
import logging
import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from mixres_shared.errors import MixresError
from mixres_shared.picks import Pick
from mixres_shared.recordings import SUFFIXES
from mixres_shared.recordings.intervals import labels_path
from mixres_shared.stream import MAX_TEXT_LENGTH

_log = logging.getLogger(__name__)

TENTH = "tenth"
"""A field that every recording has for picking: 0 to 9, dealt evenly within each label."""
_TOKEN = re.compile(r"\{([A-Za-z_][A-Za-z0-9_]*)(\+?)\}|\*\*/|[*{}]")
_MAX_WILDCARDS = 8


@dataclass(frozen=True)
class Entry:
    """A recording's file, with the fields that the pattern found in its path."""

    path: Path
    fields: dict[str, str]


class PathPattern:
    """`{name}` is a field, `*` anything within a name, `**/` any folders. It matches the end of a path."""

    def __init__(self, text: str) -> None:
        self.text = text.replace("\\", "/").removeprefix("./")
        if len(_TOKEN.findall(self.text)) > _MAX_WILDCARDS:
            raise MixresError(f"A pattern may have {_MAX_WILDCARDS} fields and wildcards at most.")
        self._shortest = self._compile("+?")
        self._longest = self._shortest if "+}" in self.text else self._compile("+")

    def fields(self, relative_path: str) -> dict[str, str] | None:
        """Return the fields in a path, or None if it does not fit. Raises MixresError if it fits in two ways."""
        match = self._shortest.search(relative_path)
        if match is None:
            return None
        fields, other = match.groupdict(), self._longest.search(relative_path)
        if other and other.groupdict() != fields:
            unsure = [name for name in fields if fields[name] != other[name]]
            raise MixresError(
                f"{relative_path} fits the pattern in two ways: {unsure[0]} may be '{fields[unsure[0]]}' or "
                f"'{other[unsure[0]]}'. Mark the field that may hold the separator, as in {{{unsure[0]}+}}."
            )
        return fields

    def _compile(self, repeat: str) -> re.Pattern[str]:
        regex, seen, at = "(?:^|/)", set(), 0
        for token in _TOKEN.finditer(self.text):
            regex += re.escape(self.text[at : token.start()])
            at, name = token.end(), token[1]
            if name:
                regex += f"(?P={name})" if name in seen else f"(?P<{name}>[^/]{token[2] or repeat})"
                seen.add(name)
            elif token[0] in "{}":
                raise MixresError(f"The pattern {self.text!r} has a stray '{token[0]}'; write fields as {{label}}.")
            else:
                regex += "[^/]*" if token[0] == "*" else "(?:[^/]+/)*"
        return re.compile(f"{regex}(?i:{re.escape(self.text[at:])})$")


def list_files(root: Path) -> Iterator[Path]:
    """Every file below a folder but the hidden ones, in a fixed order."""
    visited = set()
    for folder, folders, files in os.walk(root, followlinks=True):
        visited.add(os.path.realpath(folder))
        folders[:] = sorted(
            name
            for name in folders
            if not name.startswith((".", "__MACOSX")) and os.path.realpath(Path(folder, name)) not in visited
        )
        yield from (Path(folder, name) for name in sorted(files) if not name.startswith("."))


def entry_for(path: Path, root: Path, pattern: PathPattern | None) -> Entry | None:
    """None if the file does not fit the pattern or, without one, does not look like a recording."""
    if pattern is None:
        return Entry(path, {}) if path.suffix.lower() in SUFFIXES else None
    fields = pattern.fields(os.fsencode(path.relative_to(root).as_posix()).decode(errors="replace"))
    if fields and "subject" in fields:  # some file systems store accents decomposed
        fields["subject"] = unicodedata.normalize("NFC", fields["subject"])
    return None if fields is None else Entry(path, {key: text[:MAX_TEXT_LENGTH] for key, text in fields.items()})


def without_label_files(entries: Sequence[Entry], labels: str | None) -> list[Entry]:
    """Return the entries that are not files of labels, as `--labels` names them."""
    if labels is None:
        return list(entries)
    label_files = {os.path.realpath(path) for path in {labels_path(labels, entry.path) for entry in entries}}
    # `{stem}.txt` makes a label file its own label file too, so even one that has no recording is left out.
    return [entry for entry in entries if os.path.realpath(entry.path) not in label_files]


def find_recordings(root: Path, pattern: str | None, labels: str | None = None) -> list[Entry]:
    """The recordings in a folder, or the one that `root` is."""
    if not root.exists():
        raise MixresError(f"There is no file or folder {root}.")
    if root.is_file() and pattern is None:
        return [Entry(root, {})]
    parsed = PathPattern(pattern) if pattern else None
    files, base = ([root], Path(root.anchor)) if root.is_file() else (list(list_files(root)), root)
    entries = without_label_files([entry for path in files if (entry := entry_for(path, base, parsed))], labels)
    found = {entry.path for entry in entries}
    if not entries:
        example = f" It holds, for one, {files[0].relative_to(base)}." if files else ""
        wanted = f"file that fits the pattern '{pattern}'" if pattern else "recordings"
        raise MixresError(f"{root} has no {wanted}.{example}")
    suffixes = {path.suffix.lower() for path in found}
    passed = [path for path in files if path not in found and path.suffix.lower() in suffixes]
    if parsed and not labels and passed:
        _log.warning("%d files do not fit the pattern and are left out, such as %s", len(passed), passed[0])
    return entries


def picking_fields(entries: Sequence[Entry]) -> list[dict[str, str]]:
    """Each entry's fields, with its TENTH."""
    by_label = defaultdict(list)
    for index, entry in enumerate(entries):
        name = os.fsencode("/".join([*entry.fields.values(), entry.path.name]))
        by_label[entry.fields.get("label")].append((hashlib.sha256(name).digest(), index))
    tenths = {index: rank % 10 for group in by_label.values() for rank, (_, index) in enumerate(sorted(group))}
    return [{TENTH: str(tenths[index]), **entry.fields} for index, entry in enumerate(entries)]


@dataclass(frozen=True)
class Split:
    """A collection's recordings in three parts: for the test, at full resolution, and the rest."""

    test: list[Entry]
    full: list[Entry]
    """Picked by `full`, and not for the test."""
    rest: list[Entry]


def split_recordings(entries: Sequence[Entry], *, full: str | None, test: str | None) -> Split:
    """Divide the recordings by the picks of `--full` and `--test`. One that both pick goes to the test."""
    all_fields = picking_fields(entries)
    is_full, is_test = (Pick.parse(text).check(all_fields) if text else None for text in (full, test))
    split = Split([], [], [])
    for entry, fields in zip(entries, all_fields, strict=True):
        if is_test and is_test(fields):
            split.test.append(entry)
        else:
            (split.full if is_full and is_full(fields) else split.rest).append(entry)
    return split
