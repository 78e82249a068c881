"""The commands that add to the store and read from it: `import`, `label`, `export` and `sql`."""

from dataclasses import asdict
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from mixres_ingest.cli.output import print_labelled, print_result, print_rows
from mixres_ingest.datasets.export import export
from mixres_ingest.datasets.importing import import_recordings
from mixres_ingest.datasets.predictions import export_predictions
from mixres_ingest.datasets.selection import Selection
from mixres_ingest.fleet.api import Fleet
from mixres_shared import flags
from mixres_shared.errors import MixresError, unreadable_files
from mixres_shared.terminal import print_json


class ExportFlags(flags.DatasetFlags):
    """The flags that choose which windows `ingest export` writes."""

    def selection(self) -> Selection:
        """Return the selection that these flags describe."""
        return Selection(**self.filters())


def import_files(
    collection: flags.MixedCollectionFlags,
    reading: flags.ReadingFlags,
    path: Annotated[Path | None, Argument(help="A recording or a folder of them.", show_default=False)] = None,
    data: Annotated[Path | None, Option(metavar="DIR", help="The same as PATH.")] = None,
    resolution: Annotated[str, Option(metavar="R", help="Store the windows at this resolution.")] = "full",
    stream: flags.StreamName = None,
    fleet: flags.FleetFolder = flags.DEFAULT_FLEET,
    as_json: flags.Json = False,
) -> None:
    """Add recordings that you already hold to the store.

    Importing again adds only what is new. With --full, only the recordings that it or --test picks are added.
    """
    source = path or data
    if source is None or (path and data):
        raise MixresError("Name one file or folder to import, as in `ingest import recordings/`.")
    options = asdict(collection) | asdict(reading)
    result = import_recordings(Fleet(fleet), source, stream=stream, resolution=resolution, **options)
    if as_json:
        print_json(asdict(result))
    elif result.recordings:
        repeats = f"; {result.already_stored:,} were stored already, or are copies" if result.already_stored else ""
        repeats += f"; {result.replaced:,} that were read in another way before are replaced" if result.replaced else ""
        repeats += f"; {result.erased:,} are of someone who was erased" if result.erased else ""
        print(f"Added {result.windows:,} windows of {result.recordings:,} recordings to '{result.stream}'{repeats}.")
    if result.problems:
        raise unreadable_files(result.problems, others_done=result.recordings > 0)


def label(
    diary: Annotated[Path, Argument(help="CSV or XLSX: subject, start, end, and label or device.", show_default=False)],
    timezone: flags.Timezone = None,
    dates: Annotated[
        str | None, Option(metavar="day-first|month-first", help="The order of dates like 01/02/2024.")
    ] = None,
    stream: Annotated[str | None, Option(metavar="NAME", help="Label only this stream.")] = None,
    target: Annotated[
        str | None, Option(metavar="NAME", help="The column that holds the values, such as bpm. [default: label]")
    ] = None,
    dry_run: flags.DryRun = False,
    fleet: flags.FleetFolder = flags.DEFAULT_FLEET,
    as_json: flags.Json = False,
) -> None:
    """Label windows from a diary of who did what when.

    A later diary corrects an earlier one. A diary with a device column and no labels says who had which device when.
    """
    result = Fleet(fleet).label(diary, timezone=timezone, dates=dates, stream=stream, target=target, dry_run=dry_run)
    if as_json:
        print_json(asdict(result))
    else:
        print_labelled(result, dry_run=dry_run)


def export_file(
    out: Annotated[Path, Argument(help="The Parquet file to write; for predictions, also CSV.", show_default=False)],
    chosen: ExportFlags,
    what: Annotated[
        str, Option(metavar="windows|predictions|bouts|daily", help="The signal, or what models said of it.")
    ] = "windows",
    min_confidence: Annotated[float | None, Option(metavar="P", help="A prediction below this is `unknown`.")] = None,
    timezone: Annotated[str | None, Option(metavar="ZONE", help="The zone of days and times. [default: UTC]")] = None,
    fleet: flags.FleetFolder = flags.DEFAULT_FLEET,
    as_json: flags.Json = False,
) -> None:
    """Write windows or predictions to a file.

    Windows are decoded, and written as Parquet. Predictions are written by window, as timed bouts or as daily totals.
    """
    selection = chosen.selection()
    if what == "windows":
        if min_confidence is not None or timezone:
            raise MixresError("--min-confidence and --timezone are for --what predictions, bouts or daily.")
        dataset = Fleet(fleet).dataset(chosen.stream, version=chosen.version, selection=selection)
        windows = export(dataset, out)
        text = f"Wrote {windows:,} windows to {out}, from version {dataset.version} of the store."
        print_result(as_json, {"path": str(out), "windows": windows, "version": dataset.version}, text)
        return
    if chosen.version:
        raise MixresError("Predictions have no versions. Leave out --version.")
    rows = export_predictions(
        Fleet(fleet),
        out,
        what=what,
        min_confidence=min_confidence or 0,
        timezone=timezone,
        stream=chosen.stream,
        selection=selection,
    )
    print_result(as_json, {"path": str(out), "rows": rows}, f"Wrote {rows:,} row{'' if rows == 1 else 's'} to {out}.")


def sql(
    query: Annotated[str, Argument(help="One SELECT, in DuckDB's dialect.", show_default=False)],
    version: Annotated[str | None, Option(metavar="V", help="Read the store as it was at this version.")] = None,
    as_csv: Annotated[bool, Option("--csv", help="Print CSV.")] = False,
    fleet: flags.FleetFolder = flags.DEFAULT_FLEET,
    as_json: flags.Json = False,
) -> None:
    """Run a read-only query on the store.

    The views are `windows`, `summaries`, `annotations` and `streams`. Try "DESCRIBE windows".
    """
    if as_csv and as_json:
        raise MixresError("Choose one of --csv and --json.")
    print_rows(Fleet(fleet).sql(query, version=version), "json" if as_json else "csv" if as_csv else "table")
