"""What a device spends on its link, over TLS."""

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import mixres_device
from benchmarks.faulty_link import FaultyLink
from making import write_config
from mixres_ingest.fleet.trust.enrolment import set_up_broker
from mixres_ingest.receive.inbox import Inbox
from mixres_ingest.receive.intake import Intake
from mixres_ingest.receive.reader import Reader
from mixres_ingest.store.migration import open_store
from mixres_shared import mqtt
from mixres_shared.mqtt import Broker, Connection
from mixres_shared.wire.control import Heartbeat
from mixres_shared.wire.transport import Topic, without_heartbeat
from running import free_port, program, serving, wait_for
from veth import run_over_veth


def test_a_device_counts_what_a_capture_of_its_link_shows():
    streams = {
        "small": {"source": {"type": "synthetic", "seconds": 100, "speed": 50}},
        "large": {"source": {"type": "synthetic", "seconds": 60}, "resolution": "full"},
    }
    found = run_over_veth(streams, batch_delay_seconds=0.2)
    assert found["stored"] == found["windows_sent"] == 39 + 23
    assert found["link_bytes"] == pytest.approx(found["captured"], rel=0.03)
    assert found["captured"] > 1.2 * found["wire_bytes"]


def test_a_connection_that_was_cut_resumes_its_session_without_the_certificates(fleet):
    program("mosquitto")
    own, topic = set_up_broker(fleet.folder, "localhost", free_port()), "mixres/default/down/pi/echo"
    own.folder.joinpath("acl").write_text("pattern readwrite #\n")
    with own.running() as broker, Connection(broker, own.ingest_credentials, subscriptions=[topic]) as connection:
        assert connection.wait_until_ready(10)
        first = connection.traffic
        connection.publish(topic, b"hello")
        assert connection.receive(10)
        before = connection.traffic
        connection._link.cut()
        wait_for(lambda: connection.sessions == 2)
        assert connection._client.socket().session_reused
        assert connection.traffic - before < 0.7 * first


def test_heartbeats_ride_on_batches_that_refer_to_their_stream_and_ingest_reads_both(fleet, mosquitto, tmp_path):
    source, seen = {"type": "synthetic", "seconds": 100, "speed": 25}, []
    config = write_config(
        tmp_path, {"sensor": {"source": source}}, broker=mosquitto.url, batch_delay_seconds=0.2, heartbeat_seconds=1
    )
    watching = Connection(
        Broker.parse(mosquitto.url), subscriptions=["+/+/up/#"], deliver=lambda *each: seen.append(each)
    )
    with watching, serving(fleet, port=None, broker=mosquitto.url):
        assert mixres_device.run(config).windows_sent == fleet.status()["windows"] == 39
    payload = next(payload for topic, payload in seen if topic.endswith("/batch") and without_heartbeat(payload)[1])
    assert len(pq.read_table(pa.BufferReader(payload))) > 0
    (intake := Intake(open_store(fleet.folder))).learn_streams()
    heartbeat, batch = Reader(Inbox(), intake.definitions)._read(Topic("default", "up", "pi", "batch"), payload)
    assert Heartbeat.decode(heartbeat.content).streams.keys() == {"sensor"}
    assert batch.content.fault is None
    assert batch.content.had_reference


def test_a_broker_that_meets_a_challenge_is_kept_and_one_that_stalls_is_left(mosquitto, monkeypatch):
    monkeypatch.setattr(mqtt, "_ANSWER_SECONDS", 0)
    with (
        FaultyLink(mosquitto.port, seed=0) as link,
        Connection(Broker("127.0.0.1", link.port), subscriptions=["a/pi/+"]) as connection,
    ):
        assert connection.wait_until_ready(10)
        connection.challenge()
        wait_for(lambda: connection._asked_at is None)
        connection.watch()
        assert (connection.ready.is_set(), connection.sessions) == (True, 1)
        link.stall(60)
        connection.challenge()
        connection.watch()
        wait_for(lambda: not connection.ready.is_set(), 30)
