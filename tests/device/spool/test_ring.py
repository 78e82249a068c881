import numpy as np

from making import SENSOR
from mixres_device.spool.ring import Ring
from mixres_shared.stream import Origin, Window


def test_a_ring_keeps_the_latest_windows_exactly_within_its_cap_and_goes_when_the_config_drops_it(tmp_path):
    windows = [
        Window(
            Origin(1, 128 * n, 128, 10**15 + n, "anna", "walk", {"take": "1"}),
            np.random.default_rng(n).normal(size=(3, 128)).round(3),
        )
        for n in range(300)
    ]
    for part in (windows[:200], windows[200:]):
        ring = Ring(tmp_path / "ring", 100_000)
        for window in part:
            ring.keep([window], SENSOR)
            assert sum(path.stat().st_size for path in tmp_path.glob("ring/*")) <= 100_000
        ring.close()
    kept = [summary for _, summaries in ring.read() for summary in summaries]
    assert len(kept) > 25
    assert [each.origin for each in kept] == [each.origin for each in windows[-len(kept) :]]
    np.testing.assert_allclose([each.values(SENSOR) for each in kept], [each.samples for each in windows[-len(kept) :]])
    assert not list(Ring(tmp_path / "ring", 0).read())
