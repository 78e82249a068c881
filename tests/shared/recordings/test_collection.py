import pytest

from mixres_shared.errors import MixresError
from mixres_shared.recordings.collection import PathPattern, find_recordings, split_recordings


@pytest.fixture
def folder(tmp_path):
    for name in ("1_ann_0.wav", "1_bo_0.WAV", "2_ann_1.wav", "2_bo_1.wav", "._1_ann_0.wav", "notes.md"):
        (tmp_path / name).touch()
    return tmp_path


@pytest.mark.parametrize(
    ("pattern", "path", "fields"),
    [
        ("{label}_{trial}/sub_{subject}.csv", "a/wlk_7/sub_2.csv", {"label": "wlk", "trial": "7", "subject": "2"}),
        ("{label}/**/*.wav", "dog/2024/05/x.wav", {"label": "dog"}),
        ("{label+}_{take}.wav", "stand_up_3.wav", {"label": "stand_up", "take": "3"}),
        ("({label}).csv", "(a).csv", {"label": "a"}),
        ("{label}.csv", "a.csv.bak", None),
    ],
)
def test_a_pattern_names_the_fields_of_a_path(pattern, path, fields):
    assert PathPattern(pattern).fields(path) == fields


def test_a_name_that_fits_in_two_ways_is_not_guessed():
    with pytest.raises(MixresError, match=r"label may be 'stand' or 'stand_up'.*\{label\+\}"):
        PathPattern("{label}_{take}.wav").fields("stand_up_3.wav")


def test_the_test_pick_wins_over_the_full_pick(folder):
    entries = find_recordings(folder, "{label}_{subject}_{take}.wav")
    split = split_recordings(entries, full="subject=ann", test="take=0")
    names = [[entry.path.name for entry in side] for side in (split.test, split.full, split.rest)]
    assert names == [["1_ann_0.wav", "1_bo_0.WAV"], ["2_ann_1.wav"], ["2_bo_1.wav"]]


@pytest.mark.parametrize(
    ("pick", "message"),
    [("subject=anne", "nothing has subject anne. There are ann, bo"), ("who=ann", "no field 'who'"), ("ann", "FIELD=")],
)
def test_a_pick_that_picks_nothing_is_refused(folder, pick, message):
    with pytest.raises(MixresError, match=message):
        split_recordings(find_recordings(folder, "{label}_{subject}_{take}.wav"), full=pick, test=None)


def test_a_pattern_that_fits_nothing_shows_what_is_there(folder):
    with pytest.raises(MixresError, match=r"no file that fits .* 1_ann_0\.wav"):
        find_recordings(folder, "{label}.csv")
