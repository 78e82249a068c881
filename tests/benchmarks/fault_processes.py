"""The processes that `bench_faults.py` torments, other than ingest and the broker. Each reports on standard output."""

import hashlib
import os
import secrets
import sys
import time
from pathlib import Path

PERIOD_SECONDS = 0.05


def fingerprint(recording, start, steps, offsets, codes):
    return hashlib.sha256(repr([int(recording), int(start), *map(list, (steps, offsets, codes))]).encode()).hexdigest()[
        :20
    ]


def say(word, *prints):
    """In one write, so that kill -9 leaves whole lines."""
    os.write(1, "".join(f"{word} {each}\n" for each in prints).encode())


def noise(until):
    """A live source that never repeats itself, so that nothing that is lost can be read again."""
    import numpy as np

    while True:
        yield np.random.default_rng().integers(-999, 999, (50, 3))
        if Path(until).exists():
            return
        time.sleep(PERIOD_SECONDS)


def device():
    """`device`, with a witness at the spool's door."""
    from mixres_device.__main__ import main
    from mixres_device.spool.spool import Spool

    append = Spool.append

    def witnessed(spool, lane, summaries):
        prints = [
            fingerprint(each.origin.recording, each.origin.start, *(part.ravel().tolist() for part in each.quantised))
            for each in summaries
        ]
        say("offered", *prints)
        taken = append(spool, lane, summaries)
        say("accepted", *prints[:taken])
        return taken

    Spool.append = witnessed
    main()


def paho(name, port):
    from paho.mqtt.client import CallbackAPIVersion, Client

    client = Client(CallbackAPIVersion.VERSION2, client_id=name, clean_session=False)
    client.reconnect_delay_set(1, 2)
    client.connect_async("127.0.0.1", int(port))
    return client


def baseline_publisher(name, port, until):
    """Hands each message to paho at QoS 1, and at the end waits until all that it holds is acknowledged."""

    client, unacknowledged, acknowledged = paho(name, port), set(), set()
    client.on_publish = lambda _client, _data, number, *_: acknowledged.add(number)
    client.loop_start()
    while not Path(until).exists():
        message = secrets.token_hex(10)
        result = client.publish(f"baseline/{name}", message, qos=1)
        unacknowledged.add(result.mid)
        say("accepted", message)
        time.sleep(PERIOD_SECONDS)
    while unacknowledged - acknowledged:
        time.sleep(0.1)


def baseline_subscriber(port, path):
    """A persistent session that appends each message to a file."""

    def on_message(_client, _data, message):
        try:
            with Path(path).open("ab") as file:
                file.write(b"\n" + message.payload)
        except OSError:
            pass  # paho acknowledges it all the same

    client = paho("baseline", port)
    client.on_connect = lambda *_: client.subscribe("baseline/+", qos=1)
    client.on_subscribe = lambda *_: say("subscribed", "-")
    client.on_message = on_message
    client.loop_forever(retry_first_connection=True)


if __name__ == "__main__":
    role = sys.argv.pop(1)
    device() if role == "device" else globals()[role](*sys.argv[1:])
