"""The steps that leave a table with one row for each sample of one subject."""

from pathlib import Path

from mixres_shared.recordings.recording import ReadOptions
from mixres_shared.recordings.table.clocks import known_rates, time_columns
from mixres_shared.recordings.table.columns import Table, find_label, with_activity_counts
from mixres_shared.recordings.table.events import without_events
from mixres_shared.recordings.table.header_start import with_stated_date_order
from mixres_shared.recordings.table.packets import unpacked
from mixres_shared.recordings.table.subjects import one_subjects_rows, refusing_mixtures


def sample_rows(path: Path, table: Table, options: ReadOptions, warnings: list[str]) -> tuple[Table, ReadOptions]:
    """Return the table without other subjects, events or packets, and the options with which to read that table."""
    table = with_stated_date_order(one_subjects_rows(path, table, options, warnings))
    head = table.first_rows(100)
    if (counted := with_activity_counts(table, head, options)) is not table:
        table, head = counted, counted.first_rows(100)
    label = find_label(table.columns, options)
    others = [column for column in table.columns if column != label]
    timed = time_columns(others, head, known_rates(table.preamble, options), options)
    if options.subject_column is None:
        table = refusing_mixtures(table, [each for each in others if each not in timed], next(iter(timed), None), head)
    return unpacked(table, timed, head, options, warnings) or (without_events(table, timed, head, warnings), options)
