"""The processes of the fault benchmark: mixres's agent with a witness, and the rival's publisher and subscriber.

Run one as `python fault_processes.py ROLE ARGUMENTS...`. Each reports on standard output, in lines of a word and a
window's fingerprint:

    made          the source has produced the window
    accepted      the window is in the device's queue on disk
    refused       the device's disk had no room for it
    acknowledged  the broker has acknowledged it (the rival only)
"""

import hashlib
import os
import queue
import sqlite3
import sys
import time
from contextlib import suppress
from pathlib import Path

import numpy as np
from paho.mqtt.client import CallbackAPIVersion, Client

RATE_HZ, WINDOW_SAMPLES, CHANNELS = 1000, 50, 3
WINDOW_SECONDS = WINDOW_SAMPLES / RATE_HZ


def fingerprint(samples):
    """Return a short hash that identifies a window by its integer samples, in [channels, samples] order."""
    return hashlib.sha256(np.rint(samples).astype(np.int16).tobytes()).hexdigest()[:20]


def decode(steps, offsets, codes):
    """Return the [channels, samples] of a full-resolution summary, by the formula in docs/protocol.md."""
    return (np.reshape(offsets, (CHANNELS, 1)) + np.reshape(codes, (CHANNELS, -1))) * np.reshape(steps, (CHANNELS, 1))


def report(word, *fingerprints):
    """Print a line for each window, all in one write, so that kill -9 leaves whole lines."""
    os.write(1, "".join(f"{word} {each}\n" for each in fingerprints).encode())


def noise(until):
    """Yield random windows of [samples, channels] in real time, until the file `until` exists.

    The source never repeats itself, so a window that is lost cannot be read again.
    """
    while True:
        samples = np.random.default_rng().integers(-999, 999, (WINDOW_SAMPLES, CHANNELS))
        report("made", fingerprint(samples.T))
        yield samples
        if Path(until).exists():
            return
        time.sleep(WINDOW_SECONDS)


def run_device(*_):
    """Run the `device` command, and report which windows its spool takes and which it refuses."""
    from mixres_device.__main__ import main
    from mixres_device.spool.spool import Spool

    append = Spool.append

    def append_and_report(spool, lane, summaries):
        fingerprints = [fingerprint(decode(*each.quantised)) for each in summaries]
        taken = append(spool, lane, summaries)
        report("accepted", *fingerprints[:taken])
        report("refused", *fingerprints[taken:])
        return taken

    Spool.append = append_and_report
    main()


def open_session(name, port, **options):
    """Return a paho client with a persistent session, which reconnects within two seconds of a cut."""
    client = Client(CallbackAPIVersion.VERSION2, client_id=name, clean_session=False, **options)
    client.reconnect_delay_set(1, 2)
    client.connect_async("127.0.0.1", int(port))
    return client


def open_database(path):
    """Open a SQLite table of windows by id, in which each statement is synced to disk before it returns."""
    database = sqlite3.connect(path, isolation_level=None)
    database.execute("PRAGMA journal_mode = WAL")
    database.execute("PRAGMA synchronous = FULL")
    database.execute("CREATE TABLE IF NOT EXISTS windows (id TEXT PRIMARY KEY, payload BLOB)")
    return database


def run_publisher(name, port, path, until):
    """Publish each window at QoS 1, and keep it in an outbox on disk until the broker acknowledges it.

    A restart publishes the outbox again. If the disk is full, the window is still published from memory.
    """
    outbox, client = open_database(path), open_session(name, port)
    in_flight, acknowledgements, to_delete = {}, queue.SimpleQueue(), []

    def publish(window_id, payload):
        in_flight[client.publish(f"rival/{name}", window_id.encode() + payload, qos=1).mid] = window_id

    def delete_acknowledged():
        while not acknowledgements.empty():
            to_delete.append(in_flight.pop(acknowledgements.get()))
            report("acknowledged", to_delete[-1])
        with suppress(sqlite3.OperationalError):  # on a full disk, the next call tries again
            while to_delete:
                outbox.execute("DELETE FROM windows WHERE id = ?", to_delete[-1:])
                to_delete.pop()

    client.on_publish = lambda _client, _data, message_id, *_: acknowledgements.put(message_id)
    client.loop_start()
    for row in outbox.execute("SELECT id, payload FROM windows").fetchall():
        publish(*row)
    for samples in noise(until):
        window_id, payload = fingerprint(samples.T), samples.T.astype(np.int16).tobytes()
        try:
            outbox.execute("INSERT INTO windows VALUES (?, ?)", (window_id, payload))
            report("accepted", window_id)
        except sqlite3.OperationalError:
            report("refused", window_id)
        publish(window_id, payload)
        delete_acknowledged()
    while in_flight:
        time.sleep(0.1)
        delete_acknowledged()


def run_subscriber(port, path):
    """Store each window once by its id, and acknowledge it only when the write is synced. A full disk is waited out."""
    store, client = open_database(path), open_session("subscriber", port, manual_ack=True)

    def on_message(_client, _data, message):
        row = message.payload[:20].decode(), message.payload[20:]
        while True:
            with suppress(sqlite3.OperationalError):
                store.execute("INSERT OR IGNORE INTO windows VALUES (?, ?)", row)
                break
            time.sleep(0.1)
        client.ack(message.mid, message.qos)

    client.on_connect = lambda *_: client.subscribe("rival/+", qos=1)
    client.on_subscribe = lambda *_: report("Serving", "rival/+")
    client.on_message = on_message
    client.loop_forever(retry_first_connection=True)


if __name__ == "__main__":
    role = {"device": run_device, "publisher": run_publisher, "subscriber": run_subscriber}[sys.argv.pop(1)]
    role(*sys.argv[1:])
