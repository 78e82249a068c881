from mixres_device.control.pace import Pace
from mixres_shared.signal.resolution import FULL, parse_resolution


def test_a_model_runs_at_the_finest_resolution_that_fits_steps_down_when_behind_and_back_up():
    half, same, eighth = map(parse_resolution, ("pool:mean/2", "wavelet:db2/1", "pool:mean/8"))
    pace, seen = Pace({FULL: 150, half: 50, same: 49, eighth: 10}, budget_ms=100), []
    for slowdown, is_behind, count in ((1, False, 50), (4, False, 50), (1, False, 50), (1, True, 1)):
        for _ in range(count):
            pace.observe(slowdown * {half: 50, eighth: 10}[pace.resolution], is_behind=is_behind, may_step=True)
        seen.append(pace.resolution)
    assert (seen, pace.too_slow()) == ([half, eighth, half, eighth], None)
