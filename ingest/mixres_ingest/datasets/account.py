"""The account that an import of recordings gives: what became of each file, each second and each label."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from mixres_shared.errors import MixresError
from mixres_shared.recordings import Recording
from mixres_shared.windowing.coverage import Coverage, UnmatchedLabel


@dataclass(frozen=True)
class ReadFile:
    """A recording that gave windows, whether or not the store had them already."""

    path: str
    windows: int
    seconds_stored: float
    seconds_left_out: dict[str, float]
    seconds_in_gaps: float
    warnings: list[str]


@dataclass(frozen=True)
class UnreadFile:
    """A file that was skipped or refused."""

    path: str
    reason: str


@dataclass
class ImportResult:
    """What an import added to a stream, and what it left out. Each file is in `read`, `skipped` or `refused`."""

    stream: str
    recordings: int = 0
    """The recordings that gave windows, including copies and those that were stored already."""
    windows: int = 0
    already_stored: int = 0
    """Windows that an earlier import had added, or another file with the same content."""
    annotations: int = 0
    """The labels, intervals and events that were added or corrected."""
    replaced: int = 0
    """Summaries that an earlier import had read in another way, and that no longer count."""
    erased: int = 0
    """Windows that were left out, as their subject was erased."""
    problems: list[str] = field(default_factory=list)
    """One message for each file that was refused."""
    seconds_stored: float = 0.0
    """The time that the store now holds of these files. Windows that overlap count once."""
    seconds_left_out: dict[str, float] = field(default_factory=dict)
    """The time in these files that no window holds, by cause."""
    seconds_in_gaps: float = 0.0
    """The time within these files in which nothing was recorded."""
    read: list[ReadFile] = field(default_factory=list)
    skipped: list[UnreadFile] = field(default_factory=list)
    """The files that were not meant, or that hold no signal."""
    refused: list[UnreadFile] = field(default_factory=list)
    """The files that were meant, and could not be read to their end or gave no window."""
    unmatched_labels: list[UnmatchedLabel] = field(default_factory=list)
    dry_run: bool = False
    """If true, nothing was written, and the counts say what would have been."""

    def note_read(self, recording: Recording, coverage: Coverage) -> None:
        """Account for a recording that was read to its end. One that gave no window is refused."""
        left_out, in_gaps = coverage.seconds_left_out, coverage.seconds_in_gaps
        self.seconds_in_gaps = round(self.seconds_in_gaps + in_gaps, 6)
        self.note_seconds(coverage.seconds, left_out)
        self.unmatched_labels += coverage.unmatched()
        if not coverage.count:
            self.note_refused(
                recording.path, "it gives no window" + (f" (left out: {'; '.join(left_out)})" * bool(left_out))
            )
            return
        self.recordings += 1
        seconds = round(coverage.seconds, 6)
        self.read.append(
            ReadFile(str(recording.path), coverage.count, seconds, left_out, in_gaps, list(recording.warnings))
        )

    def note_seconds(self, stored: float, left_out: Mapping[str, float]) -> None:
        """Add to the seconds that are stored, and to those that are left out."""
        self.seconds_stored = max(0.0, round(self.seconds_stored + stored, 6))
        for cause, seconds in left_out.items():
            self.seconds_left_out[cause] = round(self.seconds_left_out.get(cause, 0.0) + seconds, 6)

    def note_skipped(self, path: Path, reason: str) -> None:
        """Account for a file that was not meant."""
        self.skipped.append(UnreadFile(str(path), reason))

    def note_refused(self, path: Path, why: str | MixresError) -> None:
        """Account for a file that was meant, given a reason or an error that names the file."""
        self.problems.append(str(why) if isinstance(why, MixresError) else f"{path}: {why}")
        self.refused.append(UnreadFile(str(path), str(why).removeprefix(f"{path}: ").replace(f"{path} ", "it ", 1)))


class NothingReadable(MixresError):
    """No file of an import could even be opened. `result` accounts for each."""

    def __init__(self, message: str, result: ImportResult) -> None:
        super().__init__(message)
        self.result = result
