import numpy as np
import pytest

from mixres_trainer import Arrays, MixresError
from mixres_trainer.data.windows import Windows


def test_clips_that_only_begin_and_end_in_silence_stay_separate_recordings():
    clips = np.pad(np.random.default_rng(0).normal(size=(10, 1, 20)), [(0, 0), (0, 0), (20, 20)])
    assert len(set(Windows(Arrays(clips, ["a"] * 10, rate_hz=60)).recording)) == 10


def test_clips_of_many_lengths_are_not_taken_for_resolutions():
    with pytest.raises(MixresError, match=r"The 40 windows have 40 sizes.*cut or pad"):
        Arrays([np.ones((1, length)) for length in range(60, 100)], ["a", "b"] * 20, rate_hz=100)


@pytest.mark.parametrize(
    ("windows", "options", "message"),
    [
        (np.zeros((2, 1, 8)), {}, "need rate_hz"),
        (np.zeros((2, 8)), {"rate_hz": 1}, r"Window 0 has shape \[8\]"),
        (np.full((2, 1, 8), np.nan), {"rate_hz": 1}, "not finite"),
        (np.zeros((3, 1, 8)), {"rate_hz": 1}, "labels needs one entry for each of the 3"),
        ([np.zeros((1, 8)), np.zeros((2, 2))], {"rate_hz": 1}, "no smaller version"),
        (np.zeros((2, 1, 8)), {"rate_hz": 1, "held_out": [0, 1]}, "True or False"),
    ],
)
def test_bad_arrays_are_refused_by_name(windows, options, message):
    with pytest.raises(MixresError, match=message):
        Arrays(windows, ["a", "b"], **options)
