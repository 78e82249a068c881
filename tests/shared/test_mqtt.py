import socket

import pytest

from mixres_shared.errors import MixresError
from mixres_shared.mqtt import Broker, Connection


@pytest.mark.parametrize(
    "url",
    [
        *("mqtt://192.0.2.20:1883", "192.0.2.20", "mqtt://hub.invalid:8883", "mqtt://[2001:db8::1]", "mqtt://0.0.0.0"),
        *("mqtt://localhost.invalid", "mqtt://127.0.0.1.invalid"),
    ],
)
def test_plain_text_beyond_loopback_is_refused_before_there_is_a_connection_to_open(url):
    broker = Broker.parse(url)
    with pytest.raises(MixresError, match=r"has no TLS.*ingest enroll.*--trusted-network.*trusted_network = true"):
        Connection(broker, subscriptions=[])
    assert Connection(broker, subscriptions=[], trusted_network=True).broker == broker


@pytest.mark.parametrize(
    "url", ["127.0.0.1", "mqtt://127.0.1.1", "mqtt://LocalHost", "[::1]:1883", "mqtts://hub.invalid"]
)
def test_loopback_and_tls_need_no_trust(url):
    assert Connection(Broker.parse(url), subscriptions=[]).broker == Broker.parse(url)


def test_a_trusted_network_carries_plain_text(mosquitto, monkeypatch):
    look_up = socket.getaddrinfo
    monkeypatch.setattr(socket, "getaddrinfo", lambda _, *rest: look_up("127.0.0.1", *rest))
    with Connection(Broker("hub.invalid", mosquitto.port), subscriptions=["echo"], trusted_network=True) as connection:
        assert connection.wait_until_ready(10)
        connection.publish("echo", b"hello")
        assert connection.receive(10) == ("echo", b"hello")
