"""Zip archives, workbooks and JSON, and the list of formats."""

import gc
import gzip
import io
import json
import pickle
import re
import sqlite3
import tarfile
import tempfile
from datetime import UTC, datetime, timedelta
from pathlib import Path
from zipfile import ZIP_DEFLATED, ZipFile

import numpy as np
import openpyxl
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from mixres_shared.errors import MixresError
from mixres_shared.recordings.formats import what_is
from mixres_shared.recordings.formats.registry import FORMATS

VALUES = np.random.default_rng(0).normal(size=(300, 2)).round(3)
ROWS = [(index / 50, x, y) for index, (x, y) in enumerate(VALUES.tolist())]
TABLE = "time (s),x,y\n" + "".join(f"{t},{x},{y}\n" for t, x, y in ROWS)


def zipped(members):
    with ZipFile(file := io.BytesIO(), "w", ZIP_DEFLATED) as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return file.getvalue()


def workbook(**sheets):
    book = openpyxl.Workbook(write_only=True)
    for title, rows in sheets.items():
        sheet = book.create_sheet(title)
        for row in rows:
            sheet.append(row)
    book.save(file := io.BytesIO())
    return file.getvalue()


def lines(values):
    return "".join(json.dumps(each) + "\n" for each in values)


def test_a_zip_gives_its_one_recording_names_the_rest_and_leaves_nothing_behind(read, tmp_path, monkeypatch):
    (temporary := tmp_path / "temporary").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(temporary))
    notes = {"meta/time.csv": TABLE, "about.txt": "Some words.\n" * 999, "__MACOSX/._a.csv": "?", "b.csv": "x\n1\n"}
    result = read(zipped(notes | {"../run 1/a.csv": TABLE}))
    assert (result.path.name, result.channels, result.rate_hz) == ("recording.csv", ("x", "y"), 50)
    assert_array_equal(result.samples, VALUES.T)
    assert "and not 'meta/time.csv', 'about.txt', 'b.csv'" in result.warned
    del result
    gc.collect()
    assert list(temporary.iterdir()) == []


def test_a_zip_may_hold_a_wfdb_record(read):
    result = read(zipped({"a.hea": "a 1 100\na.dat 16 2\n", "a.dat": np.arange(3000, dtype="<i2").tobytes()}))
    assert_array_equal(result.samples[0], np.arange(3000) / 2)


def test_a_workbook_gives_its_sheet_of_samples_with_dates_and_empty_cells(read):
    start = datetime(2024, 2, 20, 23, 59, 58)
    rows = [[start + timedelta(seconds=t), x, y] for t, x, y in ROWS]
    rows[5].pop()
    book = workbook(About=[["Age", 41]], Data=[["Left wrist"], [], ["time", "x (g)", "y (g)"], *rows])
    result = read(book, timezone="UTC")
    assert (result.units, result.rate_hz, result.start_time) == (("g", "g"), 50, start.replace(tzinfo=UTC).timestamp())
    assert_array_equal(result.samples, [VALUES[:, 0], np.where(np.arange(300) == 5, np.nan, VALUES[:, 1])])
    assert "read the sheet 'Data', and not 'About'" in result.warned


SAMPLES = [{"time_s": t, "x": x, "y": y} for t, x, y in ROWS]
SHAPES = {
    "flat": lines(SAMPLES),
    "keys in any order": lines(dict(sorted(each.items(), reverse=k % 2)) for k, each in enumerate(SAMPLES)),
    "nested": lines({"time_s": t, "payload": {"x": x, "y": y}} for t, x, y in ROWS),
    "vectors": lines({"time_s": t, "acc": [x, y]} for t, x, y in ROWS),
    "packets": lines({"type": "ACC", "data": SAMPLES[k : k + 150]} for k in (0, 150)),
    "described": lines([{"device": "A", "firmware": 3}, *SAMPLES]),
    "commented": "# Left wrist\n" + lines(SAMPLES),
    "lists": lines(ROWS),
    "cut short": lines(SAMPLES) + '{"time_s": 6.0, "x": 0.',
    "gzipped": gzip.compress(lines(SAMPLES).encode()),
    "one list": json.dumps(SAMPLES, indent=1),
    "one list of lists": json.dumps(ROWS),
    "one object": json.dumps({"items": SAMPLES}),
}


@pytest.mark.parametrize("shape", SHAPES)
def test_json_with_a_value_for_each_sample_is_a_table(read, shape):
    result = read(SHAPES[shape])
    assert_array_equal(result.samples, VALUES.T)
    assert_allclose(result.times, np.arange(300) / 50)


BAD = {
    "two recordings": (lambda: zipped({"acc.csv": TABLE, "gyr.csv": TABLE}), "several recordings, 'acc.csv', 'gyr"),
    "no recording": (lambda: zipped({"paper.pdf": "%PDF-1.4"}), "no recording, but 'paper.pdf'"),
    "bad recording": (lambda: zipped({"a.csv": "x,y\n" + "1.5,2\n" * 9}), "'a.csv': the file states no sample rate"),
    "zip in a zip": (lambda: zipped({"a.csv": zipped({"a.csv": TABLE})}), "archive within an archive"),
    "zip bomb": (lambda: zipped({"a.csv": bytes(33 << 20)}), "100 times its size"),
    "workbook bomb": (lambda: zipped({"xl/workbook.xml": bytes(33 << 20)}), "100 times its size"),
    "two sheets": (lambda: workbook(Acc=ROWS, Gyr=ROWS[:99]), "'Acc', 'Gyr' all hold samples"),
    "two lists": (lambda: json.dumps({"acc": SAMPLES, "gyr": SAMPLES}), "several lists of samples, acc, gyr"),
    "columns": (lambda: json.dumps({"x": VALUES[:, 0].tolist()}), "no list of objects"),
}


@pytest.mark.parametrize("flaw", BAD)
def test_a_container_without_one_clear_recording_is_refused(read, flaw):
    make, cause = BAD[flaw]
    with pytest.raises(MixresError, match=rf"^\S*recording\.csv: .*{cause}"):
        read(make())


def saved(save):
    save(file := io.BytesIO())
    return file.getvalue()


def database():
    (connection := sqlite3.connect(":memory:")).execute("CREATE TABLE samples (x)")
    return connection.serialize()


@pytest.mark.parametrize(
    ("name", "make"),
    [
        ("NumPy", lambda: saved(lambda file: np.save(file, VALUES))),
        ("NumPy", lambda: saved(lambda file: np.savez(file, VALUES))),
        ("Python pickle", lambda: pickle.dumps(ROWS)),
        ("SQLite", database),
        ("MATLAB MAT", lambda: b"MATLAB 7.3 MAT-file".ljust(512) + b"\x89HDF\r\n\x1a\n"),
        ("HDF5", lambda: b"\x89HDF\r\n\x1a\n" + bytes(99)),
        ("Garmin FIT", lambda: b"\x0e\x10\xd9\x07\0\1\0\0.FIT"),
        ("XDF", lambda: b"XDF:\1\x3a\1\0<?xml"),
        ("PDF", lambda: b"%PDF-1.7\n1 0 obj\n"),
        ("Video", lambda: b"\0\0\0\x20ftypisom" + bytes(99)),
        ("Excel XLS or older Office", lambda: b"\xd0\xcf\x11\xe0\xa1\xb1\x1a\xe1"),
        ("7z, RAR, tar, xz, bzip2 or zstd archive", lambda: tarfile.TarInfo("a.csv").tobuf() + TABLE.encode()),
    ],
)
def test_a_format_that_is_not_read_is_named(read, tmp_path, name, make):
    with pytest.raises(MixresError, match=f"its format is {name}, which mixres does not read") as refusal:
        read(make())
    assert "damaged" not in str(refusal.value)
    assert what_is(tmp_path / "recording.csv") == name


def test_the_manual_lists_the_formats():
    manual = (Path(__file__).parents[3] / "docs/recordings.md").read_text()
    section = manual.partition("\n## Formats\n")[2].partition("\n#")[0]
    rows = [line.split("|")[1:4] for line in section.splitlines() if line.startswith("|")][2:]
    assert [[cell.replace("`", "").strip() for cell in row] for row in rows] == [
        [each.name, each.suffixes, "formats" if each.needs else ""] for each in FORMATS if each.reader
    ]
    listed = re.sub(r"\s+", " ", section)
    assert [each.name for each in FORMATS if not each.reader and each.name not in listed] == []
