from benchmarks.bench_faults import FAULTS, run_faults


def test_nothing_is_lost_or_repeated_under_two_of_every_fault(tmp_path):
    figures, _, _ = run_faults(tmp_path, 2 * len(FAULTS), seed=0, pause_seconds=0.5)
    assert figures["spooled"] > 100
    assert (figures["lost"], figures["duplicated"], figures["altered"]) == (0, 0, 0)
