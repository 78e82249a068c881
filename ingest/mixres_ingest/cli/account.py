"""The account of an import, as text. It stays short however many files there are, since `--json` has it all."""

from collections import defaultdict
from collections.abc import Iterable, Iterator

from mixres_ingest.datasets.account import ImportResult, UnreadFile
from mixres_shared.amounts import counted, exact_seconds
from mixres_shared.terminal import printable
from mixres_shared.windowing.coverage import UnmatchedLabel

_MOST_REASONS = 6
_MOST_OF_A_REASON = 3


def print_account(result: ImportResult) -> None:
    """Print what an import added, and what became of the files, the seconds and the labels."""
    print(*map(printable, _lines(result)), sep="\n")


def _lines(result: ImportResult) -> Iterator[str]:
    asides = {
        "stored already, or in a copy": result.already_stored,
        "replaced, as an earlier import read the file in another way": result.replaced,
        "of someone who was erased": result.erased,
    }
    added = f"{counted(result.windows, 'window')} of {counted(result.recordings, 'recording')} to '{result.stream}'"
    added += "".join(f"; {count:,} {what}" for what, count in asides.items() if count)
    yield f"{'Would add' if result.dry_run else 'Added'} {added if result.recordings else 'nothing'}."
    yield f"Files: {len(result.read):,} read, {len(result.skipped):,} skipped, {len(result.refused):,} refused."
    yield from _by_reason(_files("Skipped", result.skipped))
    yield from _by_reason(_files("Refused", result.refused))
    if result.seconds_stored or result.seconds_left_out:
        left_out = sorted(result.seconds_left_out.items(), key=lambda pair: -pair[1])
        total = exact_seconds(sum(result.seconds_left_out.values()))
        gaps = f", {exact_seconds(result.seconds_in_gaps)} in gaps without samples" if result.seconds_in_gaps else ""
        yield f"Signal: {exact_seconds(result.seconds_stored)} stored, {total} left out{gaps}."
        yield from (f"  {exact_seconds(seconds)}: {cause}" for cause, seconds in left_out[: 2 * _MOST_REASONS])
    if result.unmatched_labels:
        yield f"Labels: {len(result.unmatched_labels):,} matched no window."
        yield from _by_reason(map(_label, result.unmatched_labels))


def _files(verb: str, files: list[UnreadFile]) -> Iterator[tuple[str, str]]:
    return ((f"{verb} {each.path}", each.reason) for each in files)


def _label(each: UnmatchedLabel) -> tuple[str, str]:
    line = f" (line {each.line})" if each.line else ""
    return f"{each.label!r}{line} at {exact_seconds(each.start)} of {each.file}", each.reason


def _by_reason(items: Iterable[tuple[str, str]]) -> Iterator[str]:
    """Yield a line for each of a few items with their reasons, and one line for many that have the same reason."""
    groups: defaultdict[str, list[str]] = defaultdict(list)
    for what, reason in items:
        groups[reason].append(what)
    commonest = sorted(groups.items(), key=lambda pair: -len(pair[1]))
    for reason, own in commonest[:_MOST_REASONS]:
        shown = own if len(own) <= _MOST_OF_A_REASON else [f"{own[0]} and {len(own) - 1:,} more"]
        yield from (f"  {what}: {reason}" for what in shown)
    if rest := sum(len(own) for _, own in commonest[_MOST_REASONS:]):
        yield f"  and {rest:,} more, which --json lists"
