import os
import subprocess
import urllib.request
from contextlib import ExitStack

import pytest

from making import WEARERS_PATTERN, batch, mean_model, write_wearers
from mixres_ingest import import_recordings
from mixres_ingest.store.storage import open_storage
from mixres_ingest.store.store import Store
from mixres_shared.mqtt import Broker, Connection
from mixres_shared.wire.control import Receipt
from running import free_port, is_listening, refusal, run_json, started, wait_for


@pytest.fixture
def s3(monkeypatch):
    """A local S3 server with one bucket. Nothing here may ask the cloud's metadata address."""
    for name in [name for name in os.environ if name.startswith("AWS_") or name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)
    port = free_port()
    settings = {
        "ACCESS_KEY_ID": "test",
        "SECRET_ACCESS_KEY": "test",
        "REGION": "us-east-1",
        "EC2_METADATA_DISABLED": "true",
    }
    for name, value in (settings | {"ENDPOINT_URL": f"http://127.0.0.1:{port}", "ALLOW_HTTP": "true"}).items():
        monkeypatch.setenv(f"AWS_{name}", value)
    with started("moto_server", "-H", "127.0.0.1", "-p", port, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL):
        wait_for(lambda: is_listening(port))
        urllib.request.urlopen(urllib.request.Request(f"http://127.0.0.1:{port}/bucket", method="PUT")).close()
        yield "s3://bucket/study-1"


def test_the_store_works_on_s3_and_is_refused_without_keys(tmp_path, fleet, s3, monkeypatch):
    assert "Cannot write to" in refusal("ingest", "init", "--store", "s3://other", "--fleet", fleet.folder)
    run_json("ingest", "init", "--store", s3, "--fleet", fleet.folder)
    data = write_wearers(tmp_path / "data", wearers=3, bouts=1)
    import_recordings(fleet, data, pattern=WEARERS_PATTERN, rate_hz=50, test="subject=3")
    table = Store(open_storage(fleet.folder)).summaries
    table.log.refresh()
    assert table.rewrite(table.log.files())
    table.log.checkpoint()
    assert fleet.erase(subject="2").summaries == 12
    assert (len(list(fleet.dataset().values())), len(list(fleet.dataset(version="1.0").values()))) == (24, 12)
    assert fleet.release(mean_model()).number == 1
    assert not (fleet.folder / "store").exists()

    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    assert "--instance-credentials" in refusal("ingest", "status", "--fleet", fleet.folder)


@pytest.mark.parametrize(
    ("place", "share"), [("folder", ["--share"]), ("s3", [])], ids=["shared-folder", "mirrored-s3"]
)
def test_several_workers_store_each_batch_once_when_one_is_killed(request, fleet, mosquitto, place, share):
    if place == "s3":
        run_json("ingest", "init", "--store", request.getfixturevalue("s3"), "--fleet", fleet.folder)
    flags = ["--broker", mosquitto.url, *share, "--http", 0, "--fleet", fleet.folder, "--json"]
    unanswered = {number: batch(number) for number in range(60)}
    with ExitStack() as stack:
        workers = [stack.enter_context(started("ingest", "serve", *flags, stdout=subprocess.PIPE)) for _ in range(3)]
        assert all(worker.stdout.readline() for worker in workers)
        pi = stack.enter_context(Connection(Broker.parse(mosquitto.url), subscriptions=["mixres/default/down/pi/+"]))

        def send_some_twice():
            for payload in list(unanswered.values())[:10] * 2:
                pi.publish("mixres/default/up/pi/batch", payload)
            if len(unanswered) <= 40:
                workers[0].kill()
            while message := pi.receive(0.3):
                if (receipt := Receipt.decode(message[1])).status == "stored":
                    unanswered.pop(receipt.number, None)
            return not unanswered

        wait_for(send_some_twice)
        assert [worker.poll() is None for worker in workers] == [False, True, True]
        for worker in workers:
            worker.terminate()
            worker.wait()
    assert (fleet.status()["summaries"], fleet.status()["windows"]) == (180, 180)
