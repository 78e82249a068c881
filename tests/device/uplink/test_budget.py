import random

import numpy as np
import pytest

from mixres_device.uplink.budget import BudgetMeter
from mixres_shared.wire.documents import Budget

HOURLY = Budget(bytes=1_000_000, seconds=3600)


@pytest.mark.parametrize("seed", range(3))
def test_a_budget_holds_within_5_percent_in_every_period_and_is_spread_across_restarts(tmp_path, monkeypatch, seed):
    chance, spent = random.Random(seed), np.zeros(4 * 3600)
    meter, traffic = None, 0
    for second in range(0, len(spent), 5):
        monkeypatch.setattr("time.time", lambda second=second: 1e9 + second)
        if meter is None or chance.random() < 0.02:
            meter, traffic, spent[second] = BudgetMeter(tmp_path / "budget.json", HOURLY, second), 600, 600
        meter.update(HOURLY, traffic, second)
        while meter.affords(size := chance.randint(100, meter.piece_bytes)):
            traffic, spent[second] = traffic + size + 200, spent[second] + size + 200
            meter.update(HOURLY, traffic, second)
    for seconds, tolerance in ((3600, 0.05), (600, 0.15)):
        sums = np.convolve(spent, np.ones(seconds), "valid") / (HOURLY.bytes * seconds / 3600)
        assert np.abs(sums - 1).max() < tolerance
