import json

import pytest
from typer.testing import CliRunner

from mixres_ingest import MixresError
from mixres_ingest.cli import app
from mixres_shared.wire.documents import Policy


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
