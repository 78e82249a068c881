"""Tables that hold several subjects."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from mixres_shared.errors import MixresError
from mixres_shared.recordings import ReadOptions
from mixres_shared.recordings.collection import Entry, split_by_subject
from mixres_shared.windowing.windower import open_capture

VALUES = np.round(np.random.default_rng(0).normal(size=12_000), 3)


def in_turn(column, subjects, count=200):
    rows = (f"{at / 20},{each},{VALUES[at] + rank}\n" for at in range(count) for rank, each in enumerate(subjects))
    return f"time_s,{column},x\n" + "".join(rows)


@pytest.mark.parametrize(
    ("column", "subjects"),
    [("subject", (1, 2)), ("tag_id", "abc"), ("id", (1, 2)), ("device", ("L", "R")), ("who", "ab"), ("ring", (71, 94))],
)
def test_rows_of_several_wearers_are_refused_with_the_column_and_the_flag(read, column, subjects):
    with pytest.raises(MixresError, match=f"column '{column}' .* give --subject-column {column} "):
        read(in_turn(column, subjects))
    assert read(in_turn(column, subjects), subject_column="none").samples.shape[1] == 200 * len(subjects)


def test_a_second_wearer_is_noticed_late_in_a_file(read):
    assert read(in_turn("participant", [7], 12_000)).samples.shape == (1, 12_000)
    with pytest.raises(MixresError, match="--subject-column participant"):
        read(in_turn("participant", [7], 12_000) + "0,8,1\n0.05,8,2\n")


def test_each_subject_has_its_own_samples_rate_start_and_labels(tmp_path, read):
    rows = [(1_700_000_000 + at / 20, "007", "sit", VALUES[at]) for at in range(400)]
    rows += [(1_700_000_005 + at / 50, "Bea", "run", -VALUES[at]) for at in range(500)]
    path = tmp_path / "both.csv"
    path.write_text("time,who,doing,x\n" + "".join(",".join(map(str, row)) + "\n" for row in sorted(rows)))
    options = ReadOptions(subject_column="who", label_column="doing")
    entries = split_by_subject([Entry(path, {"site": "a"})], options)
    assert [each.fields for each in entries] == [{"site": "a", "subject": "007"}, {"site": "a", "subject": "Bea"}]
    first, second = (read(path, **vars(each.options(options))) for each in entries)
    assert (first.start_time, second.start_time) == (1_700_000_000, 1_700_000_005)
    assert_allclose([first.rate_hz, second.rate_hz], [20, 50], rtol=1e-4)
    assert (set(first.labels), set(second.labels)) == ({"sit"}, {"run"})
    assert_array_equal(first.samples, [VALUES[:400]])
    assert_array_equal(second.samples, [-VALUES[:500]])


def test_each_subject_keeps_an_id_of_its_own_when_the_file_grows(tmp_path):
    path, options, seen = tmp_path / "tags.csv", ReadOptions(subject_column="tag"), []

    def ids(text):
        path.write_text(text)
        captures = [
            open_capture(entry, options, lambda key: [each for each in seen if each.key == key])
            for entry in split_by_subject([Entry(path, {})], options)
        ]
        seen.extend(each.sighted for each in captures)
        return [each.identity for each in captures]

    before, after = ids(in_turn("tag", "ab", 100)), ids(in_turn("tag", "ab", 200) + "0,c,1\n0.05,c,2\n0.1,c,1\n")
    assert after[:2] == before
    assert len(set(after)) == 3


def test_a_table_without_names_is_split_by_a_position(read):
    rows = (
        f"{who},Jog,{49105962326000 + at * 50_000_000},{VALUES[at]},1.5;\n" for who in (33, 17) for at in range(9000)
    )
    text = "".join(rows)
    with pytest.raises(MixresError, match="give --subject-column 1 "):
        read(text, time_unit="ns")
    assert_array_equal(read(text, subject_column="1", subject="17", time_unit="ns").samples[0], VALUES[:9000])
