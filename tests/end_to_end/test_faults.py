from benchmarks.bench_faults import FORGED_FAULTS, REAL_FAULTS, Mixres, Rival, run_faults


def test_nothing_spooled_is_lost_or_repeated_under_two_of_every_fault_real_or_forged(tmp_path):
    (figures,) = run_faults([Mixres(tmp_path)], REAL_FAULTS + FORGED_FAULTS, rounds=2, pause_seconds=0.5)
    assert figures["spooled"] > 100
    assert (figures["lost"], figures["duplicated"], figures["altered"]) == (0, 0, 0)


def test_the_benchmarks_rival_loses_nothing_from_its_outbox_while_its_broker_lives(tmp_path):
    faults = [each for each in REAL_FAULTS if each != "kill the broker"]
    (figures,) = run_faults([Rival(tmp_path)], faults, rounds=1, pause_seconds=0.5)
    assert figures["spooled"] > 20
    assert (figures["lost"], figures["duplicated"], figures["altered"]) == (0, 0, 0)
