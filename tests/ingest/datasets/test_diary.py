from datetime import date, datetime, time

import openpyxl
import pytest

from making import batch, sensor
from mixres_ingest import MixresError, import_recordings
from running import run, run_json

NOON = 1706702400  # 2024-01-31 12:00 UTC, 13:00 in Berlin
MINUTES = sensor(60, rate_hz=1)
EXPECTED = ["walk", "walk", None, "sit", "old", "old"]


@pytest.fixture
def apply(tmp_path, fleet, deliver):
    """Applies a diary to six one-minute windows of the subject 7, which their device labelled `old`."""
    deliver(batch(count=6, stream=MINUTES, subject="7", label="old", at=NOON))

    def apply(text, encoding="utf-8", **options):
        (tmp_path / "diary.csv").write_text(text, encoding)
        return fleet.label(tmp_path / "diary.csv", **{"timezone": "Europe/Berlin"} | options)

    return apply


def labels(fleet, **options):
    return [window.label for window in fleet.dataset(**options).windows]


def rows(*spans):
    return "subject,start,end,label\n" + "".join(
        f"{who},2024-01-31 13:{start},2024-01-31 13:{end},{label}\n" for who, start, end, label in spans
    )


@pytest.mark.parametrize(
    "text",
    [
        rows((7, "00", "02:30", "walk"), (7, "02:30", "04", "sit")),
        "Study 3\n\nActivity;Participant ID;Date;From;To;Notes\n"
        "walk;7;31.01.2024;13:00;13:02:30;ça\n;;;;;\nsit;7.0;31.01.2024;13:02:30;13:04;\n",
        "Subject\tStart time\tEnd time\tLabel\n7\t1/31/2024 1:00 PM\t1/31/2024 1:02:30 PM\twalk\n"
        "7\t1/31/2024 1:02:30 PM\t1:04 PM\tsit\n",
        "subject,start,end,label\n7,2024-01-31T12:00Z,2024-01-31T07:02:30-05:00,walk\n7,1706702550,1706702640,sit\n",
        "subject,date,start,end,label,tz\n7,2024-01-31,23:00,0:02:30,walk,+12:00\n7,2024-01-31,12:02:30,12:04,sit,UTC\n",
        "subject,start (UTC+2),end,label\n7,2024-01-31 14:00,14:02:30,walk\n7,2024-01-31 17:02:30+05:00,17:04,sit\n",
    ],
    ids=["plain", "spreadsheet", "american", "zoned", "past-midnight", "offsets"],
)
@pytest.mark.parametrize("encoding", ["utf-8-sig", "cp1252"])
def test_a_diary_labels_whole_windows_however_it_was_written(fleet, apply, text, encoding):
    result = apply(text, encoding)
    assert (result.rows, result.windows, result.unmatched, result.overlaps) == (2, 3, [], [])
    assert labels(fleet) == EXPECTED


def test_a_workbook_is_read_as_its_cells_show(tmp_path, fleet, apply):
    workbook = openpyxl.Workbook()
    workbook.active.append(["How to fill this in"])
    sheet = workbook.create_sheet("Diary")
    for row in (
        ["Subject", "Date", "Start", "End", "Label"],
        [7, date(2024, 1, 31), time(13), time(13, 2, 30), "walk"],
        [],
        ["7 ", None, datetime(2024, 1, 31, 13, 2, 30), "13:04", "sit"],
    ):
        sheet.append(row)
    workbook.save(tmp_path / "diary.xlsx")
    run_json("ingest", "label", tmp_path / "diary.xlsx", "--timezone", "Europe/Berlin", "--fleet", fleet.folder)
    assert labels(fleet) == EXPECTED


def test_a_date_cell_without_a_time_is_that_whole_day(tmp_path, fleet, apply):
    workbook = openpyxl.Workbook()
    for row in (["device", "subject", "start", "end"], ["pi", "bo", date(2024, 1, 30), date(2024, 1, 31)]):
        workbook.active.append(row)
    workbook.save(tmp_path / "who.xlsx")
    assert fleet.label(tmp_path / "who.xlsx", timezone="UTC").windows == 6
    assert apply(rows((7, "00", "01", ""))).rows == 0


def test_the_latest_diary_wins_reaches_late_windows_and_leaves_earlier_versions_alone(fleet, apply, deliver):
    apply(rows((7, "00", "08", "walk")))
    before = fleet.dataset().version
    apply(rows((7, "01", "02", "run"), (7, "02", "03", "(unlabelled)"), (7, "03:10", "03:20", "walk")))
    deliver(batch(1, count=3, first=6, stream=MINUTES, subject="7", at=NOON))
    assert labels(fleet) == ["walk", "run", None, *["walk"] * 5, None]
    assert labels(fleet, version=before) == ["walk"] * 6


def test_a_dry_run_lists_what_looks_wrong_and_changes_nothing(tmp_path, fleet, apply):
    text = rows(
        (7, "00", "03", "Walking"),
        (7, "02", "04", "walkng"),
        (7, "30", "40", "OLD"),
        ("007", "00", "05", "run"),
        (7, "04", "05", ""),
    )
    result = apply(text, dry_run=True)
    assert [line[:6] for line in result.unmatched] == ["row 4:", "row 5:", "row 6:"]
    assert "did you mean '7'" in result.unmatched[1]
    assert result.overlaps == ["rows 2 and 3 disagree for 60 s, where neither applies"]
    assert result.spellings == [["Walking", "walkng"]]
    printed = run(
        "ingest", "label", tmp_path / "diary.csv", "--timezone", "+01:00", "--dry-run", "--fleet", fleet.folder
    )
    assert "'Walking', 'walkng'" in printed.stdout
    assert "'OLD' as 'old'" in printed.stdout
    assert labels(fleet) == ["old"] * 6
    apply(text)
    assert labels(fleet) == ["Walking", "Walking", None, "walkng", "old", "old"]


def test_labels_that_differ_only_in_case_or_joiner_are_one_class_in_the_spelling_of_the_store(fleet, apply):
    spans = [("00", "01", "Sit_down"), ("00", "02", "sit down"), ("02", "03", "sit down"), ("03", "04", "Old")]
    result = apply(rows(*((7, *span) for span in spans)))
    assert (result.respelled, result.overlaps) == ({"Sit_down": "sit down", "Old": "old"}, [])
    assert labels(fleet) == ["sit down"] * 3 + ["old"] * 3


def test_short_codes_and_signs_keep_labels_apart(fleet, apply):
    written = ["F", "f", "tilt -1", "tilt 1", "Rhesus+", "Rhesus-"]
    assert apply(rows(*((7, f"0{n}", f"0{n + 1}", label) for n, label in enumerate(written)))).respelled == {}
    assert labels(fleet) == written


def test_a_device_that_changed_hands_gets_its_subjects_and_their_diaries(fleet, apply):
    apply(rows(("bo", "00", "09", "run")))
    assert apply("device,subject,start,end\npi,bo,2024-01-31 13:04,\n").windows == 2
    assert [(each.subject, each.label) for each in fleet.dataset().windows] == [("7", "old")] * 4 + [("bo", "run")] * 2


@pytest.mark.parametrize(
    ("row", "options", "message"),
    [
        ("7,2024-01-31 13:00,2024-01-31 13:05,a", {"timezone": None}, "row 2: .* no time zone"),
        ("7,2024-01-31 13:00,2024-01-31 13:05,a", {"timezone": "Berlin"}, "no time zone 'Berlin'"),
        ("7,01/02/2024 13:00,01/02/2024 13:05,a", {}, "give --dates"),
        ("7,13/02/2024 13:00,02/14/2024 13:05,a", {}, "one order"),
        ("7,2024-10-27 02:30,2024-10-27 04:00,a", {}, "clocks of Europe/Berlin change"),
        ("7,2024-03-31 02:30,2024-03-31 04:00,a", {}, "clocks of Europe/Berlin change"),
        ("7,2024-01-31 13:05,2024-01-31 13:00,a", {}, "does not end after"),
        ("7,2024-01-31 12:30,1:15,a", {}, "that day or the next"),
        ("7,13:00,13:05,a", {}, "not a date and time"),
        (",2024-01-31 13:00,2024-01-31 13:05,a", {}, "subject is missing"),
    ],
)
def test_a_diary_that_is_ambiguous_or_wrong_is_refused_whole(fleet, apply, row, options, message):
    with pytest.raises(MixresError, match=message):
        apply(f"subject,start,end,label\n{row}\n7,2024-01-31T12:00Z,2024-01-31T12:05Z,b\n", **options)
    assert labels(fleet) == ["old"] * 6


def test_a_file_in_local_time_is_reached_once_it_is_imported_with_its_zone(tmp_path, fleet):
    text = "time,x\n" + "".join(f"2024-01-31 13:00:{second:02},{second % 3}\n" for second in range(60))
    (tmp_path / "7.dat").write_text(text)
    (tmp_path / "diary.csv").write_text(rows((7, "00", "01", "walk")))
    for timezone, untimed, label in ((None, 1, None), ("UTC", 0, None), ("Europe/Berlin", 0, "walk")):
        import_recordings(fleet, tmp_path, pattern="{subject}.dat", window_seconds=60, timezone=timezone)
        assert fleet.label(tmp_path / "diary.csv", timezone="Europe/Berlin").untimed_windows == untimed
        assert labels(fleet) == [label]


@pytest.mark.parametrize(
    "text",
    [
        "subject,start,end,label\n7,45322.54167,45322.5434,walk\n7,45322.5434,45322.54444,sit\n",
        "subject;date;start;end;label\n7;45322;0,541667;0,543403;walk\n7;45322;0,543403;0,544444;sit\n",
        "subject,date,start,end,label\n,yyyy-mm-dd,hh:mm (UTC),hh:mm (UTC),\n"
        "7,2024-01-31,12:00,12:02:30,walk\n7,2024-01-31,12:02:30,12:04,sit\n",
    ],
    ids=["serial", "serial-apart", "units"],
)
def test_a_spreadsheets_serial_dates_and_a_row_of_units_are_read(fleet, apply, text):
    apply(text)
    assert labels(fleet) == EXPECTED


@pytest.mark.parametrize(
    "text",
    [
        "ID,onset_N1,wake_N1,onset_N2,wake_N2,onset_N3,wake_N3\n7,23:00:00,07:00:00,01:00,06:00,22:00,\n",
        "wake_N1,onset_N1,wake_N2,onset_N2,wake_N3,onset_N3,ID\n07:00,23:00,06:00,01:00,,22:00,7\n",
        "participant;start date;bed1;wake1;bed2;wake2;bed3;wake3\n7;45322;11:00 PM;7:00 AM;1:00 AM;6:00 AM;;8:00\n",
        "ID,D1_date,D1_wakeup,D1_inbed,D2_date,D2_wakeup,D2_inbed,D3_date,D3_wakeup,D3_inbed,D4_date,D4_wakeup\n"
        "7,31/01/2024,08:00,23:00,01/02/2024,07:00,01:00,02/02/2024,06:00,22:00,03/02/2024,NA\n",
    ],
    ids=["ggir-basic", "reordered", "with-a-date", "ggir-advanced"],
)
def test_a_sleep_log_has_a_pair_of_columns_for_each_night(tmp_path, fleet, deliver, text):
    deliver(batch(count=48, stream=sensor(3600, rate_hz=1), subject="7", label="awake", at=NOON))
    (tmp_path / "log.csv").write_text(text)
    result = fleet.label(tmp_path / "log.csv", timezone="Europe/Berlin")
    assert [hour for hour, label in enumerate(labels(fleet), 13) if label == "sleep"] == [
        *range(23, 31),
        *range(49, 54),
    ]
    assert result.unmatched == ["row 2, night 3: it lacks a time or a date, and is passed over"]
