import json
from xml.etree import ElementTree

import numpy as np
import pytest
from typer.testing import CliRunner

from making import WEARERS_PATTERN, write_wearers
from mixres_ingest import import_recordings
from mixres_trainer import Arrays, MixresError, influence
from mixres_trainer.cli import app
from mixres_trainer.theory.findings import plot, tables
from tones import tones


def test_influence_is_given_by_resolution_class_and_subject_and_leaves_out_the_test_windows(fleet, tmp_path):
    reading = {"data": write_wearers(tmp_path / "data"), "pattern": WEARERS_PATTERN, "rate_hz": 50}
    import_recordings(fleet, **reading, full="subject=1,2", test="subject=4")
    import_recordings(fleet, **reading, full="subject=3", resolution="pool:mean/8")
    words = [
        "influence",
        "--draws",
        "2",
        "--steps",
        "5",
        "--fleet",
        fleet.folder,
        "--out",
        tmp_path / "a.svg",
        "--json",
    ]
    found = json.loads(CliRunner().invoke(app, list(map(str, words)), catch_exceptions=False).stdout)
    assert [each["resolution"] for each in found["resolutions"]] == [f"pool:mean/{n}@bits4" for n in (8, 16, 32)]
    for each in found["resolutions"]:
        assert (each["windows"], list(each["per_subject"])) == (120, ["1", "2"])
        assert each["low"] * 120 == pytest.approx(
            sum(own["low"] * own["windows"] for own in each["per_class"].values())
        )
        assert each["ratio"] == pytest.approx(each["high"] / each["low"])
        assert each["window_bytes"] < found["full_window_bytes"]
    assert ElementTree.parse(found["plot"]).getroot().tag.endswith("svg")


def test_each_window_has_its_figures_and_names_stay_text():
    chance, names = np.random.default_rng(0), ["$flat$ <b>&", "細かい\x1b"]
    windows = chance.integers(-9, 9, (90, 1, 32)).astype(float)
    data = Arrays(windows, names * 45, rate_hz=32, held_out=np.arange(90) < 10)
    found = influence(data, resolutions=["full", "pool:mean/32@exact"], draws=3, steps=5)
    same, coarse = found.resolutions
    assert (same.ratio, same.difference, same.shares["ratio_in_bounds"]) == (1, 0, 1)
    assert coarse.ratio != pytest.approx(1)
    own = found.per_window[coarse.resolution].difference[found.table["label"].to_numpy() == names[1]]
    assert own.mean() == pytest.approx(coarse.per_class[names[1]].difference)
    assert {names[0], "細かい\\x1b"} <= set(ElementTree.fromstring(plot(found)).itertext())
    assert [row[0] for row in tables(found)[2].rows] == names


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ({"draws": 1}, "2 to 1,000 draws"),
        ({"resolutions": ["bands:4x4", "pool:max/4"]}, "different views"),
        ({"seed": -1}, "seed"),
    ],
)
def test_what_cannot_be_measured_is_refused(keys, cause):
    with pytest.raises(MixresError, match=cause):
        influence(tones(), **keys)
