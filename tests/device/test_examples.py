"""The examples in the docstrings of the public functions."""

import doctest

import numpy as np
import pytest

import mixres_device
from making import mean_model, write_csv


def run_example(function, **names):
    example = doctest.DocTestParser().get_doctest(function.__doc__, names, function.__name__, None, 0)
    failed, attempted = doctest.DocTestRunner().run(example)
    assert (failed, attempted > 0) == (0, True)


@pytest.fixture(autouse=True)
def in_a_temporary_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_the_example_of_run_delivers_its_windows(fleet, broker):
    run_example(mixres_device.run, broker=broker)
    assert len(fleet.dataset("motion").windows) == 23


def test_the_example_of_predict(tmp_path):
    (tmp_path / "model.onnx").write_bytes(mean_model(labels=("sitting", "walking")))
    write_csv(tmp_path / "wrist.csv", np.tile(np.repeat([-1.0, 1.0], 128), (3, 1)))
    run_example(mixres_device.predict)
