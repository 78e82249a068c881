from datetime import UTC, datetime

import pytest

from mixres_ingest import MixresError
from mixres_ingest.datasets.diary import read_diary


@pytest.fixture
def read(tmp_path):
    """A diary's target, and its rows as subject, device, the hours since 2024-01-31 of start and end, and value."""

    def read(text, target):
        (tmp_path / "diary.csv").write_text(text.replace("@", "2024-01-31 "))
        diary = read_diary(tmp_path / "diary.csv", "UTC", None, target, first_time={}.get)
        day = datetime(2024, 1, 31, tzinfo=UTC)
        return diary.target, [
            (each.subject, each.device, *((at - day).seconds / 3600 for at in (each.start, each.end)), each.value)
            for each in diary.entries
        ]

    return read


@pytest.mark.parametrize(
    ("text", "target", "rows"),
    [
        ("subject,start,end,pain\nJose\u0301,@10:00,11:00,3\n7,@12:00,,0\n7,@13:00,,\n7,@14:00,15:00,(unlabelled)",
         "pain", [("Jos\u00e9", None, 10, 11, 3.0), ("7", None, 12, 12, 0.0), ("7", None, 14, 15, None)]),
        ("subject,time,food\n7,@10:00,tea;bun\n7,@11:00,tea;egg", "food",
         [("7", None, 10, 10, ("bun", "tea")), ("7", None, 11, 11, ("egg", "tea"))]),
        ("subject,date,time,event\n7,2024-01-31,10:00,fall", "event", [("7", None, 10, 10, "fall")]),
        ("subject,date,weight (kg)\n7,2024-01-31,70.5", "weight", [("7", None, 0, 0, 70.5)]),
        ("device,subject,start,end,place\npi,7,@10:00,11:00,wrist", "place", [(None, "pi", 10, 11, "wrist")]),
        ("device,start,end,site\npi,@10:00,11:00,north", "site", [(None, "pi", 10, 11, "north")]),
    ],
)  # fmt: skip
def test_a_named_target_takes_numbers_tags_and_points_of_a_subject_or_a_device(read, text, target, rows):
    assert read(text, target) == (target, rows)


def test_without_a_target_a_diary_gives_labels_or_assigns_devices(read):
    assert read("subject,start,end,label\n7,@10:00,11:00,3", None) == ("label", [("7", None, 10, 11, "3")])
    assert read("subject,start,end,device\n7,@10:00,11:00,pi", None) == ("subject", [("7", "pi", 10, 11, "7")])


@pytest.mark.parametrize(
    ("target", "message"), [(None, "give --target"), ("pain", "start or time, and 'pain'"), ("subject", "cannot be")]
)
def test_a_diary_that_lacks_what_its_target_needs_is_refused(read, target, message):
    with pytest.raises(MixresError, match=message):
        read("subject,start,label\n7,@10:00,fall", target)
