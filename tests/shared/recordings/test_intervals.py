import numpy as np
import pytest

from making import write_csv
from mixres_shared.annotation import Annotation
from mixres_shared.errors import MixresError
from mixres_shared.recordings import ReadOptions
from mixres_shared.recordings.collection import Entry
from mixres_shared.stream import Origin
from mixres_shared.windowing.settings import StreamSettings
from mixres_shared.windowing.windower import WarningLog, Windower, open_capture

SETTINGS = StreamSettings(window_seconds=1)


@pytest.fixture
def opened(tmp_path):
    """The capture, stream and windows of five seconds at 10 Hz from 2024-01-31 10:00:00 UTC, given its intervals."""

    def opened(text, encoding="utf-8", start=1706695200, target=None):
        path = tmp_path / "data/walk 1.csv"
        write_csv(path, [start + np.arange(50) / 10, np.arange(50) % 7], ("time", "x"))
        path.with_suffix(".txt").write_text(text, encoding)
        entry = Entry(path, {"subject": "anna", "label": "from the path"})
        capture = open_capture(entry, ReadOptions(labels="{stem}.txt", target=target))
        stream = SETTINGS.stream_like(capture.recording)
        return capture, stream, [each for group in Windower(stream, SETTINGS).windows(capture) for each in group]

    return opened


@pytest.fixture
def labelled(opened):
    def labelled(*arguments, **keywords):
        capture, stream, windows = opened(*arguments, **keywords)
        WarningLog().log(capture.recording)
        assert {window.origin.label for window in windows} == {None}
        return [capture.label_of(window.origin, stream) for window in windows]

    return labelled


def test_intervals_become_annotations_as_they_are_written(opened):
    capture, stream, _ = opened("-3\t-2\tearly\n-1\t1\twalk\n1\t2.04\twalk\n2.5\t2.5\tclick\n")
    assert capture.annotations(stream)["label"] == [
        Annotation(Origin(capture.identity, start, length, 1706695200_000_000 + 100_000 * start, "anna"), value)
        for start, length, value in [(0, 10, "walk"), (10, 10, "walk"), (25, 0, "click")]
    ]


@pytest.mark.parametrize(
    ("text", "target", "expected"),
    [
        ("start,end,label,bpm\n0,1,a,72\n1,2,b,\n2,,c,0\n3,4,d,NaN", "bpm", [(0, 10, 72.0), (20, 0, 0.0)]),
        ("start;end;BPM\n0;1,5;72,5", "bpm", [(0, 15, 72.5)]),
        ("start,end,birds\n0,1,wren; owl\n1,2,owl;owl\n2,3,7", "birds",
         [(0, 10, ("owl", "wren")), (10, 10, ("owl",)), (20, 10, ("7",))]),
        ("time (ms),beat\n500,N\n1300,1", "beat", [(5, 0, "N"), (13, 0, "1")]),
        ("start,end,duration\n0,1,4", "duration", [(0, 10, 4.0)]),
        ("0.5\t0.5\tV\n", "beat", [(5, 0, "V")]),
        ("0.5,V\n", "beat", [(5, 0, "V")]),
    ],
)  # fmt: skip
def test_a_target_takes_numbers_tags_or_classes_and_leaves_the_label_alone(opened, text, target, expected):
    capture, stream, windows = opened(text, target=target)
    found = capture.annotations(stream)[target]
    assert [(each.origin.start, each.origin.length, each.value) for each in found] == expected
    assert {each.target for each in found} == {target}
    assert {window.origin.label for window in windows} == {"from the path"}


def test_labels_are_classes_whatever_they_look_like(opened):
    capture, stream, _ = opened("start,end,label\n0,1,3\n1,2,4")
    assert [each.value for each in capture.annotations(stream)["label"]] == ["3", "4"]


@pytest.mark.parametrize(
    ("text", "target", "message"),
    [
        ("start,end,label\n0,1,a", "bpm", "no column 'bpm'"),
        ("start,end,subject\n0,1,a", "subject", "cannot be 'subject'"),
        ("start,end,bpm\n0,1,inf", "bpm", "line 2: 'inf' is not a finite number"),
        ("start,end,bpm\n0,1e30,5", "bpm", "beyond any recording"),
        ("start,end,bpm\n0,1,5", " ", "takes the name of a column"),
    ],
)
def test_a_target_that_cannot_be_read_is_refused(opened, text, target, message):
    with pytest.raises(MixresError, match=message):
        opened(text, target=target)


@pytest.mark.parametrize(
    "text",
    [
        "0.000000\t1.500000\tsit, ça\n\\\t100.0\t900.0\n1.500000\t4.000000\trun\n2.5\t2.5\tclick\n",
        "0,000000\t1,500000\tsit, ça\r\n1,500000\t4,000000\trun\r\n",
        'start,end,label\n1.5,2.5,run\n2.5,4,run\n0,1.5,"sit, ça"\n,,\n',
        "My diary\n\nActivity;Begin (ms);Duration (ms)\nsit, ça;0;1500\nrun;1500;2500\n",
        "event_id;recording_date;start;end;class_id;label\n;;ms;ms;;\n1;x;0;1500;7;sit, ça\n2;x;1500;4000;8;run\n",
        "file|from|to|class\nwalk 1.csv|0:00:00|0:00:01.5|sit, ça\nData\\walk 1.CSV|1.5|4|run\nother.csv|0|9|no\n",
        "start;end;label\n2024-01-31T11:00:00+01:00;2024-01-31T10:00:01.5Z;sit, ça\n1706695201.5;1706695204;run\n",
    ],
    ids=["audacity", "audacity-commas", "touching", "titled", "units", "by-file", "dated"],
)
@pytest.mark.parametrize("encoding", ["utf-8", "cp1252"])
def test_intervals_label_the_windows_that_they_cover_whole(labelled, text, encoding):
    assert labelled(text, encoding) == ["sit, ça", None, "run", "run", None]


def test_a_window_under_two_labels_has_neither(labelled):
    assert labelled("0,5,walk\n2.2,2.4,trip\n") == ["walk", "walk", None, "walk", "walk"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("start,end,true label,guessed label\n0,1,a,b", "could both be the label"),
        ("start_ms,end,label\n0,1000,a", "differ in their unit"),
        ("\n2,1,run", "line 2: .* does not end after it starts"),
        ("run,1,2", "'run' is not a time"),
        ("1:30,2:30,run", "may be hours or minutes"),
        ("2024-01-31 10:00:00,2024-01-31 10:00:04,run", "with their zone"),
        ("1,5,2,5,run", "more than start, end and label"),
        ("start_sample,end_sample,label\n0,20,run", "counts samples"),
        ("2024-01-31T10:00:00Z,2024-01-31T10:00:04Z,run", "does not say when it starts"),
    ],
)
def test_intervals_that_are_wrong_or_ambiguous_are_refused(labelled, text, message):
    with pytest.raises(MixresError, match=message):
        labelled(text, start=0)


@pytest.mark.parametrize("text", ["10:00:00,10:00:04,run", "file,start,end,label\nother/walk 1.csv,0,4,run"])
def test_intervals_that_label_nothing_earn_a_warning(labelled, caplog, text):
    assert labelled(text) == [None] * 5
    assert "no labelled interval covers a whole window" in caplog.text
