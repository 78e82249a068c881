import json
import time

import pytest
from typer.testing import CliRunner

from making import mean_model
from mixres_ingest import MixresError
from mixres_ingest.cli import app
from mixres_ingest.fleet.ledger import Ledger
from mixres_ingest.fleet.responder import Responder
from mixres_ingest.store.roster import Roster, last_sightings
from mixres_shared.wire.control import Answer, Fetch, Heartbeat, Refusal, StreamState
from mixres_shared.wire.documents import Policy, from_runs, to_runs

NAMES = [f"pi-{number}" for number in range(20)]
MODELS = [mean_model(labels=("low", name)) for name in "abcd"]


class Field:
    """Twenty devices, as ingest hears them."""

    def __init__(self, store):
        self.store, self.ledger, self.roster = store, Ledger(store.control), Roster(store.storage, "worker")
        self.answering = Responder(self.ledger, self.roster)
        for name in NAMES:
            self.hear(name)

    def hear(self, name, *, refuses=None, beat=(), **state):
        self.ledger.refresh()
        mark = refuses and self.ledger.release(refuses).fingerprint
        refusals = [Refusal(kind="release", number=refuses, payload=mark, reason="too slow")] if refuses else []
        own = {"has_key": True, "streams": {"sensor": StreamState(**state)}, "refusals": refusals} | dict(beat)
        sent = list(self.answering.on_heartbeat(name, Heartbeat(**own)))
        self.roster.save()
        return [kind for _, kind, _ in sent]

    def offered(self, number):
        list(self.answering.steer(lambda: last_sightings(self.store.storage)))
        self.ledger.refresh()
        return [name for name in NAMES if (own := self.ledger.release_for(name, "sensor")) and own.number == number]


@pytest.fixture
def field(open_store):
    return Field(open_store())


def test_a_percentage_is_exact_grows_over_the_same_devices_and_costs_only_those_that_lack_the_model(fleet, field):
    model = mean_model(ballast=100_000)
    assert fleet.release(model, percent=12, dry_run=True).number is None
    first = fleet.release(model, percent=12)
    assert (first.number, len(first.devices), field.offered(1)) == (1, 3, first.devices)
    assert first.total_bytes == pytest.approx(3 * len(model), rel=0.02)
    for name in first.devices:
        field.hear(name, release=1)
    fleet.set_policy(budget="100kB/hour")
    wider = fleet.release(model, percent=50)
    assert set(first.devices) < set(wider.devices)
    assert (wider.total_bytes, wider.slowest_seconds) == pytest.approx((7 * len(model), 3600), rel=0.03)
    with pytest.raises(MixresError, match="nothing has device pi-99"):
        fleet.release(model, devices=["pi-1", "pi-99"])


def test_a_stage_opens_once_the_last_has_soaked_and_failures_halt_the_rest(fleet, field):
    fleet.release(MODELS[0])
    fleet.release(MODELS[1], stages=[10, 50], soak_seconds=60)
    for seconds, reached in ((59, 2), (60, 10)):
        for name in field.offered(2):
            field.hear(name, release=2, release_seconds=seconds)
        assert len(field.offered(2)) == reached
    last, fetcher = [name for name in field.offered(2) if name not in fleet.releases()[1]["running"]][:2]
    field.hear(fetcher, fetching=2)
    field.hear(last, refuses=2)
    assert (field.offered(2), len(field.offered(1))) == ([], 20)
    assert fleet.releases()[1]["halted"] == f"1 of 4 devices failed; {last}: too slow"
    ((_, _, answer),) = field.answering.on_fetch(fetcher, Fetch(number=2, offset=0, piece_bytes=100, pieces=1))
    assert Answer.decode(answer).halted == [2]


def test_a_release_for_all_halts_only_when_most_fail_and_a_forgery_counts_for_nothing(fleet, field):
    fleet.release(MODELS[0])
    forged = [Refusal(kind="release", number=1, payload="0" * 16, reason="the fleet's key did not sign it")]
    assert all("release" in field.hear(name, beat={"refusals": forged}) for name in NAMES[10:])
    for name in NAMES[:3]:
        field.hear(name, release=1)
    for count, name in enumerate(NAMES[3:7], start=1):
        assert field.hear(name, refuses=1) == []
        assert bool(field.offered(1)) == (count < 4)


def test_rolling_back_twice_goes_further_back_and_passes_over_what_only_some_had(fleet, field):
    for number, model in enumerate(MODELS):
        fleet.release(model, devices=["pi-1"] * (number == 2))
    assert [(each.number, each.restores) for each in (fleet.rollback(), fleet.rollback(), fleet.rollback(to=4))] == [
        (5, 2),
        (6, 1),
        (7, 4),
    ]
    assert [fleet.model(number) for number in (5, 6, 7)] == [MODELS[1], MODELS[0], MODELS[3]]
    assert len(field.store.control.read(["kind"], {"kind": ["model"]})) == 4
    with pytest.raises(MixresError, match="no release 9"):
        fleet.rollback(to=9)


def test_a_rollback_does_not_spread_a_model_that_was_only_tried_on_some_devices(fleet, field):
    fleet.release(MODELS[0], devices=["pi-1"])
    fleet.release(MODELS[1])
    for devices in ([], ["pi-1", "pi-2"]):
        with pytest.raises(MixresError, match="release 1, which only some of these devices were given"):
            fleet.rollback(devices=devices)
    assert fleet.rollback(devices=["pi-1"], dry_run=True).restores == 1
    assert len(fleet.rollback(to=1).devices) == 20


def test_a_rollback_of_one_device_does_not_stand_in_the_way_of_the_fleets(fleet, field):
    for model in MODELS[:2]:
        fleet.release(model)
    assert [(len(each.devices), each.restores) for each in (fleet.rollback(devices=["pi-1"]), fleet.rollback())] == [
        (1, 1),
        (20, 1),
    ]


@pytest.mark.parametrize(("beat", "reached"), [({"stopping": True}, 2), ({"every": 0}, 1)])
def test_a_stage_takes_another_device_for_one_that_stopped_but_waits_for_one_that_fell_silent(
    fleet, field, beat, reached
):
    fleet.release(MODELS[0], stages=[5])
    (first,) = field.offered(1)
    field.hear(first, release=1, beat=beat)
    field.roster.devices[first].heard -= 10
    field.hear(next(name for name in NAMES if name != first))
    assert len(field.offered(1)) == reached
    assert (first in fleet.releases()[0]["remark"]) == (reached == 1)


def test_a_restored_store_numbers_on_above_what_devices_have_and_marks_them(fleet, field):
    field.hear("pi-0", release=7, beat={"policy": 4})
    field.hear("pi-1", release=2**62)
    assert "it has policy 4, which a restored store" in fleet.status()["devices"][0]["marks"]["behind"]
    assert (fleet.release(MODELS[0]).number, fleet.set_policy(full_share=0)) == (8, [5])
    assert field.hear("pi-0", release=7, beat={"policy": 4}) == ["policy", "release", "answer"]


@pytest.mark.parametrize("flag", ["--device", "--stream"])
def test_an_empty_name_never_means_all(fleet, field, flag):
    with pytest.raises(MixresError, match=r"empty value|not a valid name"):
        CliRunner().invoke(
            app, ["policy", flag, "", "--full-share", "0", "--fleet", str(fleet.folder)], catch_exceptions=False
        )


def test_a_devices_settings_lie_over_the_fleets_whichever_came_first(fleet, field):
    def followed(name):
        field.ledger.refresh()
        policy = Policy.decode(field.ledger.policy_for(name).content)
        return policy.of_stream("sensor").resolution, policy.full_share, policy.budget and policy.budget.bytes

    fleet.set_policy(devices=["pi-1"], resolution="pool:mean/4", budget="none")
    fleet.set_policy(budget="2MB/day", full_share="5%")
    fleet.set_policy(stream="sensor", resolution="wavelet:db2/3")
    assert followed("pi-1") == ("pool:mean/4@bits4", 0.05, None)
    assert followed("pi-2") == followed("enrolled-later") == ("wavelet:db2/3@bits3", 0.05, 2_000_000)
    fleet.set_policy(devices=["pi-1"], reset=True)
    fleet.set_policy(full_share="none")
    assert followed("pi-1") == followed("pi-2") == ("wavelet:db2/3@bits3", None, 2_000_000)


def test_a_policy_comes_from_a_file_or_flags_and_is_shown_as_it_is_written(fleet, field, tmp_path):
    (tmp_path / "plan.toml").write_text('budget = "50 MB/month"\nfull_share = 0.02\nduty-cycle = "10%"', "utf-8-sig")
    words = ["policy", tmp_path / "plan.toml", "--batch-delay", "2h", "--fleet", fleet.folder, "--json"]
    (shown,) = json.loads(CliRunner().invoke(app, list(map(str, words))).stdout)["policies"]
    assert [shown[key] for key in ("budget", "full_share", "duty_cycle", "batch_delay")] == [
        "50MB/month",
        "2%",
        "1min/10min",
        "2h",
    ]


def test_a_file_sets_a_budget_and_one_streams_keys_together_or_not_at_all(fleet, field, tmp_path):
    def take(text, *flags):
        (tmp_path / "plan.toml").write_text(f'budget = "2MB/day"\n{text}')
        words = ["policy", tmp_path / "plan.toml", *flags, "--fleet", fleet.folder]
        CliRunner().invoke(app, list(map(str, words)), catch_exceptions=False)
        return [(each["stream"], each["budget"], each["resolution"], each["full_share"]) for each in fleet.policies()]

    wrongs = {"streams = 1": "a table for each", "[streams.sensor]\nrate = 1": "no key 'rate'"}
    for text, cause in (wrongs | {'[streams.sensor]\nbudget = "1MB/day"': "whole device"}).items():
        with pytest.raises(MixresError, match=cause):
            take(text)
    assert not fleet.policies()
    assert take('[streams.sensor]\nresolution = "pool:mean/4"\nfull-share = "1%"', "--full-share", "3%") == [
        (None, "2MB/day", None, "3%"),
        ("sensor", None, "pool:mean/4@bits4", "3%"),
    ]


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"budget": "2MB"}, "needs a period"),
        ({"budget": "2Mb/day"}, "Cannot read the size"),
        ({"budget": "2MB/m"}, "Cannot read the duration"),
        ({"budget": "100kB/month"}, "20,000 a day"),
        ({"budget": "1MB/day", "stream": "sensor"}, "whole device"),
        ({"full_share": "5"}, "like 5% or 0.05"),
        ({"duty_cycle": "2h/1h"}, "no longer than its period"),
        ({"resolution": "mp3"}, "Unknown resolution"),
        ({"send": "all"}, "`predictions` alone"),
        ({"resolution": "full", "stream": "snesor"}, "They have sensor"),
    ],
)
def test_a_bad_policy_is_never_signed(fleet, field, keys, message):
    with pytest.raises(MixresError, match=message):
        fleet.set_policy(**keys)
    assert fleet.policies() == []


def test_status_marks_devices_that_are_offline_stalled_or_behind(fleet, field):
    fleet.release(MODELS[0], devices=["pi-3"])
    field.hear("pi-0", beat={"every": 10})
    field.roster.devices["pi-0"].heard -= 30
    field.hear("pi-1", beat={"stopping": True})
    field.hear("pi-2", stalled=True)
    field.hear("pi-4", beat={"overdue_seconds": 7200})
    field.hear("pi-5", idle_seconds=2, beat={"time": time.time() - 3600})
    devices = fleet.status()["devices"]
    assert [list(each["marks"]) for each in devices[:6]] == [
        ["offline"],
        ["offline"],
        ["stalled"],
        ["behind"],
        ["behind"],
        [],
    ]
    assert devices[5]["clock_offset_seconds"] == pytest.approx(-3600, abs=60)
    text = CliRunner().invoke(app, ["status", "--fleet", str(fleet.folder)]).stdout
    assert all(
        line in text for line in ("pi-3: it lacks release 1", "waited 2 hours", "pi-5: its clock is 60 min behind")
    )


def test_runs_hold_any_windows_and_a_regular_stretch_is_one():
    windows = {(5, 128 * n) for n in range(100)} | {(-3, n * n) for n in range(9)}
    assert from_runs(to_runs(windows)) == windows
    assert to_runs(windows)[-1] == (5, 0, 128, 100)
