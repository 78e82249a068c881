"""The device's reports, as the commands print them."""

import json
import time
from collections.abc import Iterable
from dataclasses import asdict
from datetime import UTC, datetime
from itertools import groupby

from mixres_device.inference.offline import Prediction
from mixres_device.status import Status
from mixres_shared.amounts import about_seconds
from mixres_shared.recordings.describe import Description
from mixres_shared.terminal import print_table, printable


def print_status(status: Status) -> None:
    if status.running:
        link = "Ingest hears it" if status.connected else status.link_problem or "It is starting"
        print(printable(f"{status.name} is running. {link}."))
    else:
        print(f"{status.name} is not running." + (f" It last ran at {_utc(status.updated)}." if status.updated else ""))
    print(f"Its spool holds {status.spooled:,} rows, in {status.spool_bytes:,} of {status.spool_max_bytes:,} bytes.\n")
    print_table(
        ("stream", "source", "resolution", "windows", "last window", "label", "release"),
        (
            (
                name,
                each.source,
                each.resolution or "",
                each.windows,
                _utc(each.last_window),
                each.label or "",
                each.release or "",
            )
            for name, each in status.streams.items()
        ),
    )
    if status.counts:
        print_table(("so far", ""), ((name.replace("_", " "), count) for name, count in sorted(status.counts.items())))
    if status.policy:
        print(f"It follows policy {status.policy}{', and is waiting for its budget' * status.rationed}.")
    for refusal in status.refusals:
        print(printable(f"It refused {refusal}."))
    for name, each in status.streams.items():
        if each.label and each.label_until:
            print(describe_label(name, each.label, each.label_until, ends_with_agent=each.label_ends_with_agent))
        if each.classifies_at:
            print(f"{name} is classified at {each.classifies_at}, in {each.latency_ms} ms a window.")
        if each.fetching:
            print(f"{name} is fetching release {each.fetching}.")
        if each.problem:
            print(printable(f"{name}: {each.problem}"))


def describe_label(stream: str, label: str, until: float, *, ends_with_agent: bool) -> str:
    """Say in a sentence how long a stream's label holds. `until` is in seconds since 1970."""
    end = f"{_utc(until)} (in {about_seconds(until - time.time())}){', or until the agent stops' * ends_with_agent}"
    return printable(f"{stream} is labelled {label!r} until {end}.")


def print_description(name: str, found: Description) -> None:
    size = f"{found.samples:,} pixels"
    if found.rate_hz:
        size = f"{found.samples:,} samples at {found.rate_hz:g} Hz ({found.samples / found.rate_hz:,.1f} s)"
    firsts = ("missing" if value is None else f"{value:g}" for value in found.first)
    rows = zip(found.channels, found.units, firsts, strict=True)
    print_table(("channel", "unit", "first"), rows, title=f"{name}: {found.kind}, {size}")
    for warning in found.warnings:
        print(printable(f"Warning: {warning}"))


def print_predictions(predictions: Iterable[Prediction]) -> None:
    for path, own in groupby(predictions, lambda each: each.path):
        print(printable(str(path)))
        for each in own:
            print(printable(f"{each.start_seconds:10.2f} s  {each.confidence:4.0%}  {each.label}"))


def print_predictions_as_json(predictions: Iterable[Prediction]) -> None:
    """One document, written as the predictions come, and whole even if a file then fails."""
    print('{"predictions": [', end="")
    try:
        for number, each in enumerate(predictions):
            print(", " * (number > 0) + json.dumps(asdict(each), default=str), end="")
    finally:
        print("]}")


def _utc(seconds: float | None) -> str:
    return f"{datetime.fromtimestamp(seconds, UTC):%Y-%m-%d %H:%M:%S} UTC" if seconds else ""
