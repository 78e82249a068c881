import re
import subprocess
from typing import get_args

import pytest

from making import write_config
from mixres_device.cli import setup
from mixres_device.cli.flags import BrokerFlags
from mixres_device.config import load_config
from mixres_device.sources import AnySource
from running import program, refusal, run, run_json

SOURCES = [each.model_fields["type"].default for each in get_args(get_args(AnySource)[0])]


@pytest.mark.parametrize("source", SOURCES)
def test_the_template_is_valid_for_every_source_also_with_its_examples_turned_on(tmp_path, source):
    path = tmp_path / "device.toml"
    setup.write_config(path, BrokerFlags("mqtts://host"), name="pi", source=source, private=False, fleet=None)
    assert [stream.source.type for stream in load_config(path).streams.values()] == [source]
    path.write_text(re.sub(r"^# (?!release_key)(\w+ = )", r"\1", path.read_text(), flags=re.MULTILINE))
    assert load_config(path).subject == "participant-7"


def test_init_check_and_status_work_before_the_first_run_and_store_nothing(tmp_path, fleet, broker):
    assert run("device", "init", "--name", "pi", "--broker", broker, cwd=tmp_path).returncode == 0
    assert "exists" in refusal("device", "init", cwd=tmp_path)
    checked = run_json("device", "run", "--check", cwd=tmp_path)
    assert (checked["streams"]["sensor"]["resolution"], checked["broker_problem"]) == ("full@prd20", None)
    assert "pi is not running" in run("device", "status", cwd=tmp_path).stdout
    assert load_config(tmp_path / "device.toml").release_key in (fleet.folder / "fleet.json").read_text()
    assert not (tmp_path / "state").exists()


@pytest.mark.parametrize(
    "command", [("init", "--broker", "URL"), ("emulate", "--broker", "URL"), ("run",), ("run", "--check")]
)
def test_a_broker_without_tls_on_another_machine_is_refused_before_anything_is_written(tmp_path, command):
    url = "mqtt://hub.invalid"
    if command[0] == "run":
        write_config(tmp_path, {"s": {"source": {"type": "synthetic"}}}, broker=url)
    before = list(tmp_path.iterdir())
    assert "has no TLS" in refusal("device", *(url if word == "URL" else word for word in command), cwd=tmp_path)
    assert list(tmp_path.iterdir()) == before


def test_init_writes_down_a_trusted_network_and_gives_boards_of_one_host_name_their_own_names(tmp_path):
    configs = [tmp_path / "a.toml", tmp_path / "b.toml"]
    for each in configs:
        run("device", "init", "--broker", "mqtt://hub.invalid", "--trusted-network", "--config", each, check=True)
    first, second = map(load_config, configs)
    assert (str(first.connection().broker), first.name != second.name) == ("mqtt://hub.invalid:1883", True)


def test_an_enrolled_devices_made_up_wearable_is_a_stream_of_its_own(tmp_path):
    keys = {
        "name": "pi",
        "link": BrokerFlags("mqtts://hub.invalid"),
        "private": False,
        "fleet": None,
        "has_bundle": True,
    }
    for source in ("synthetic", "serial"):
        setup.write_config(tmp_path / f"{source}.toml", source=source, **keys)
    assert [*load_config(tmp_path / "synthetic.toml").streams, *load_config(tmp_path / "serial.toml").streams] == [
        "synthetic",
        "sensor",
    ]


def test_a_stream_that_could_never_send_anything_is_refused(tmp_path):
    write_config(tmp_path, {"s": {"source": {"type": "synthetic"}, "send_summaries": False}})
    assert "every window would be lost" in refusal("device", "run", cwd=tmp_path)


def test_systemd_accepts_the_unit_wherever_the_config_is(tmp_path):
    config = tmp_path / 'my "study" 100%h $HOME' / "device.toml"
    assert run("device", "init", "--systemd", "--config", config).returncode == 0
    unit = config.with_name("mixres-device.service")
    assert r'my \"study\" 100%%h $$HOME/device.toml"' in unit.read_text()
    result = subprocess.run([program("systemd-analyze"), "verify", unit], capture_output=True, text=True)
    assert (result.returncode, "mixres" in result.stderr) == (0, False), result.stderr
