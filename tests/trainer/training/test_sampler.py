from itertools import islice

import numpy as np
import pyarrow as pa
import pytest

from mixres_shared.signal.front_end import FrontEnd
from mixres_trainer import Arrays
from mixres_trainer.data.windows import Windows
from mixres_trainer.training.process_group import ProcessGroup
from mixres_trainer.training.recipe import load_recipe
from mixres_trainer.training.sampler import Sampler
from mixres_trainer.trials.sample import Sample


def test_a_window_of_a_triggers_random_share_trains_for_all_that_it_stands_for():
    arrays, weights = Arrays(np.zeros((100, 1, 32)), ["owl"] * 50 + ["wind"] * 50, rate_hz=32), np.ones(100)
    weights[90:] = 16
    windows = Windows(Sample(arrays.stream, arrays.table.append_column("weight", pa.array(weights))))
    front_end = FrontEnd.of(arrays.stream, "waveform")
    sampler = Sampler(windows, np.ones(100, bool), front_end, load_recipe(None), ProcessGroup())
    drawn = np.concatenate([each[0] for each in islice(sampler.draws(0), 100)])
    assert np.histogram(drawn, [0, 50, 90, 100])[0] / len(drawn) == pytest.approx([0.5, 0.1, 0.4], abs=0.01)
    assert np.bincount(windows.label.codes[sampler.repeats()[0]]).tolist() == [50, 200]
