from mixres_shared.wire.documents import from_runs, to_runs


def test_runs_hold_any_windows_and_a_regular_stretch_is_one():
    windows = {(5, 128 * n) for n in range(100)} | {(-3, n * n) for n in range(9)}
    assert from_runs(to_runs(windows)) == windows
    assert to_runs(windows)[-1] == (5, 0, 128, 100)
