import numpy as np
import pytest

from making import SENSOR, summaries, write_config
from mixres_device.config import load_config
from mixres_device.control.controller import Controller
from mixres_device.control.policies import SendPlan
from mixres_device.spool.spool import Lane, Spool
from mixres_ingest.fleet.ledger import Signer
from mixres_ingest.fleet.trust.keys import ensure_identity, signing_key
from mixres_shared.errors import MixresError
from mixres_shared.stream import Origin
from mixres_shared.wire.documents import Budget, Policy
from mixres_shared.wire.rules import DutyCycle
from mixres_shared.wire.signed import Content, Targets

HOURLY = Budget(bytes=1_000_000, seconds=3600)


@pytest.fixture
def start(tmp_path):
    def start(**stream):
        streams = {"sensor": {"source": {"type": "synthetic"}} | stream}
        config = load_config(write_config(tmp_path, streams, release_key=ensure_identity(tmp_path).release_key))
        spool = Spool(config.state / "spool", max_bytes=10**6, batch_delay_seconds=300)
        control = Controller(config, spool)
        control.add_stream(SENSOR)
        return config, spool, control

    return start


def signed(folder, number, content, kind="policy"):
    signer = Signer("default", signing_key(folder, ensure_identity(folder)))
    return signer.row(kind, number, None, Targets(), content)["payload"]


class Unknown(Content):
    curfew: int


@pytest.mark.parametrize(
    ("number", "content", "kind", "reason"),
    [
        (3, Policy(resolution="wavelet:db2/1"), "policy", "wavelet:db2/1 is above the ceiling of 'sensor'"),
        (3, Policy(streams={"sensor": {"full_share": 0.1}}), "policy", "full is above the ceiling"),
        (3, Policy(resolution="wavelet:db2/9"), "policy", "at most 7 levels"),
        (3, Unknown(curfew=22), "policy", "unknown key 'curfew'"),
        (3, Policy.model_construct(full_share=2.0), "policy", "full_share"),
        (3, Policy(), "request", "another fleet, device or purpose"),
        (1, Policy(), "policy", "older than policy 2"),
    ],
)
def test_a_policy_persists_and_one_that_is_invalid_or_past_the_ceiling_leaves_it(
    start, tmp_path, number, content, kind, reason
):
    ceiling, good = {"ceiling": ["wavelet:db2/2"]}, Policy(resolution="wavelet:db2/3", batch_delay_seconds=7)
    control = start(**ceiling)[2]
    control.offer("policy", signed(tmp_path, 2, good))
    control.offer("policy", signed(tmp_path, number, content, kind))
    assert reason in control.refusals()[0].reason
    _, spool, again = start(**ceiling)
    assert (control.policies.current, again.policies.current, spool.batch_delay_seconds) == (good, good, 7)


def test_a_policy_that_passes_the_ceiling_still_sets_the_budget_until_the_next_policy(start, tmp_path):
    ceiling = {"ceiling": ["wavelet:db2/2"]}
    control = start(**ceiling)[2]
    control.offer("policy", signed(tmp_path, 1, Policy(resolution="wavelet:db2/3")))
    control.offer("policy", signed(tmp_path, 2, Policy(resolution="full", budget=HOURLY)))
    again = start(**ceiling)[2]
    assert control.policies.current == again.policies.current
    assert (again.policies.number, again.policies.current.budget) == (1, HOURLY)
    assert again.policies.current.resolution.startswith("wavelet:db2/3")
    again.offer("policy", signed(tmp_path, 3, Policy()))
    assert start(**ceiling)[2].policies.current == Policy()


def test_a_ceiling_that_is_lowered_later_outranks_the_stored_policy_and_forbids_a_ring(start, tmp_path):
    start()[2].offer("policy", signed(tmp_path, 1, Policy(resolution="pool:mean/2", full_share=1, budget=HOURLY)))
    config, _, control = start(ceiling=["wavelet:db2/2"])
    plan = SendPlan(config, SENSOR, control.policies.current)
    assert (str(plan.resolution), plan.is_in_share(Origin(1, 0, 1))) == ("wavelet:db2/2@bits3", False)
    assert control.policies.current.budget == HOURLY
    with pytest.raises(MixresError, match="Remove its ring_max_bytes"):
        SendPlan(start(ceiling=["wavelet:db2/2"], ring_max_bytes=10**6)[0], SENSOR, Policy())


def test_the_share_and_the_duty_cycle_take_their_part_of_the_windows(start):
    policy = Policy(full_share=0.1, duty_cycle=DutyCycle(on_seconds=64, period_seconds=256))
    plan, origins = (
        SendPlan(start()[0], SENSOR, policy),
        [Origin(7, 128 * n, 128, n * 2_560_000) for n in range(4000)],
    )
    assert np.mean(list(map(plan.is_in_share, origins))) == pytest.approx(0.1, abs=0.015)
    assert list(map(plan.is_on_duty, origins)) == ([True] * 25 + [False] * 75) * 40


def test_details_go_last_are_evicted_first_and_a_backlog_of_budgets_lowers_the_resolution(start):
    config, spool, _ = start()
    plan = SendPlan(config, SENSOR, Policy(budget=Budget(bytes=10_000, seconds=60)))
    for number in range(25):
        spool.append(
            Lane("summaries", SENSOR, "full", is_detail=True), summaries(100, first=100 * number, resolution="full")
        )
        if number == 0:
            spool.tend(seal_all=True)
            assert (plan.has_room_for_share(spool), plan.under_pressure(spool)) == (False, plan.resolution)
        spool.append(Lane("summaries", SENSOR, "key"), summaries(20, first=20 * number))
        spool.tend(seal_all=True)
    assert [batch.is_detail for batch in spool.batches()][:26] == [False] * 25 + [True]
    assert set(spool.counters.counts()) == {"evicted_details"}
    spool.tend(seal_all=True)
    assert str(plan.under_pressure(spool)) == "wavelet:db2/2@prd80"


def test_a_policy_can_narrow_the_configs_schedule_and_duty_cycle_but_not_widen_them(tmp_path):
    stream = {"source": {"type": "synthetic"}, "schedule": "08:00-12:00 UTC", "duty_cycle": "30min/1h"}
    config = load_config(write_config(tmp_path, {"sensor": stream}))
    plan = SendPlan(config, SENSOR, Policy(schedule="10:00-20:00 UTC", duty_cycle="100%"))
    hours = [half / 2 for half in range(48) if plan.is_on_duty(Origin(1, 0, 128, half * 1800 * 10**6))]
    assert hours == [10, 11]
