import numpy as np
import pytest

from making import write_csv
from mixres_ingest import MixresError, import_recordings


@pytest.fixture
def labelled(tmp_path, fleet):
    """The labels of five one-second windows that begin at 2024-01-31 10:00:00 UTC, given a file of intervals."""

    def labelled(text, encoding="utf-8", start=1706695200):
        write_csv(tmp_path / "data/walk 1.csv", [start + np.arange(50) / 10, np.arange(50) % 7], ("time", "x"))
        (tmp_path / "data/walk 1.txt").write_text(text, encoding)
        result = import_recordings(fleet, tmp_path / "data", window_seconds=1, labels="{stem}.txt")
        if result.problems:
            raise MixresError(result.problems[0])
        return [window.label for window in fleet.dataset().windows]

    return labelled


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
