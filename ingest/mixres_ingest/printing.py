"""Ingest's reports, as the commands print them."""

from typing import Any

from mixres_ingest.datasets.erasing import Erased
from mixres_ingest.datasets.labelling import Labelled
from mixres_shared.command_line import print_table, printable

_MOST_LISTED = 50


def print_status(report: dict[str, Any]) -> None:
    def pairs(mapping: dict[str, object]) -> str:
        return ", ".join(f"{key}: {value}" for key, value in mapping.items() if value)

    def row(device: dict[str, Any]) -> tuple[object, ...]:
        counts = dict(device.get("counts", {}))
        refusals = {f"refused release {each['number']}": each["reason"] for each in device.get("refusals", {}).values()}
        return (
            *(device[key] for key in ("name", "windows", "wire_bytes")),
            counts.pop("evicted", 0),
            device["predictions"],
            pairs(device.get("releases", {})),
            "revoked"
            if device["revoked"]
            else (device["last_heard"] or "").replace("T", " ").replace("+00:00", " UTC"),
            pairs(counts | refusals),
        )

    headings = ("device", "windows", "wire bytes", "evicted", "predictions", "release", "last heard", "notes")
    print_table(headings, map(row, report["devices"]))
    for stream in report["streams"]:
        unlabelled = [("(unlabelled)", stream["unlabelled"])] if stream["unlabelled"]["windows"] else []
        print(printable(f"Stream {stream['name']}: {stream['windows']:,} windows; {stream['description']}"))
        for heading, shares in (
            ("resolution", stream["resolutions"].items()),
            ("label", [*stream["labels"].items(), *unlabelled]),
        ):
            print_table((heading, "windows", "wire bytes"), ((key, *share.values()) for key, share in shares))
    if report["raw_bytes"]:
        print(
            f"At version {report['version']}, the summaries take {report['stored_bytes']:,} bytes in the store: "
            f"{report['stored_bytes'] / report['raw_bytes']:.1%} of the {report['raw_bytes']:,} that all windows "
            "would take at full resolution and 16 bits."
        )
    if report["quarantined"]:
        print(f"Rejected batches in the store's quarantine: {report['quarantined']:,}.")


def print_labelled(result: Labelled, *, dry_run: bool) -> None:
    print(printable("Columns: " + ", ".join(f"{role} is '{heading}'" for role, heading in result.columns.items())))
    spellings = [", ".join(map(repr, group)) for group in result.spellings]
    sections = {
        "Rows that match nothing": result.unmatched,
        "Overlaps": result.overlaps,
        "Alike but for spelling": spellings,
    }
    for title, lines in sections.items():
        if lines:
            more = [f"and {len(lines) - _MOST_LISTED:,} more, which --json lists"] * (len(lines) > _MOST_LISTED)
            print("\n  ".join([f"{title}:", *map(printable, lines[:_MOST_LISTED]), *more]))
    if result.untimed_windows:
        print(f"{result.untimed_windows:,} of their windows have no time. Import local times with --timezone.")
    verb = "Would apply" if dry_run else "Applied"
    print(f"{verb} {result.rows:,} rows, which cover {result.windows:,} stored windows.")


def describe_erased(erased: Erased, verb: str) -> str:
    return "\n".join(
        [
            f"{verb} {erased.summaries:,} summaries, {erased.predictions:,} predictions, "
            f"{erased.diary_rows:,} diary rows and {erased.quarantined:,} quarantined batches. "
            "Exports, models and backups are not touched.",
            *map(printable, erased.warnings),
        ]
    )
