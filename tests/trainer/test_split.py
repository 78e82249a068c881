from dataclasses import replace

import pytest

from mixres_ingest import MixresError, StoredWindow
from mixres_trainer.split import split_windows


def windows(subjects):
    """Each subject has six recordings of four windows."""
    return [
        StoredWindow(
            "pi", 10 * who + take, start, 1, None, str(who), "ab"[take % 2], {"take": str(take)}, "full", False
        )
        for who in range(subjects)
        for take in range(6)
        for start in range(4)
    ]


def sides(given, key, test=None, seed=0):
    split = split_windows(given, test=test, seed=seed)
    return [{getattr(given[index], key) for index in side} for side in (split.train, split.test)]


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(("subjects", "key"), [(10, "subject"), (2, "recording")])
def test_subjects_are_kept_apart_or_else_recordings(subjects, key, seed):
    train, test = sides(windows(subjects), key, seed=seed)
    assert len(test) == 2
    assert not train & test
    assert sides(windows(subjects), "label", seed=seed) == [{"a", "b"}] * 2


def test_what_was_imported_as_held_out_never_trains_whatever_the_test_pick():
    given = [replace(each, held_out=each.subject == "0") for each in windows(3)]
    assert sides(given, "subject", "subject=1") == [{"2"}, {"1"}]


def test_holding_everything_out_is_refused():
    with pytest.raises(MixresError, match="Hold out less"):
        split_windows(windows(2), test="subject=0,1", seed=0)
