"""`make bench-ingest`: how fast one `ingest serve` on Mosquitto stores the batches of a thousand devices."""

import argparse
import itertools
import json
import os
import resource
import selectors
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import closing, contextmanager
from pathlib import Path

import numpy as np
import pyarrow as pa

from benchmarks.mqtt_packets import CONNECT, PUBLISH, SUBACK, SUBSCRIBE, after_topic, packet, take_packets, text
from making import FRUGAL, SENSOR
from mixres_ingest.store.storage import open_storage
from mixres_ingest.store.store import Store
from mixres_shared import synthetic
from mixres_shared.signal.resolution import parse_resolution
from mixres_shared.stream import Origin, Window
from mixres_shared.terminal import print_table
from mixres_shared.wire.batch import BatchHeader, encode_batch, summary_rows
from mixres_shared.wire.packing import pack_rows
from running import Mosquitto, started

DEVICES = 1000
ROUND_BATCHES = 8000
TURNS = 4
"""How often the small store and the large one are each timed."""
LARGE_FLEET = 100_000
BARE_SUBSCRIBER = """
import sys, time
from paho.mqtt.client import CallbackAPIVersion, Client
times, client = [], Client(CallbackAPIVersion.VERSION2)
def on_message(*_):
    times.append(time.perf_counter())
    if len(times) == int(sys.argv[2]):
        client.disconnect()
client.on_message, client.on_subscribe = on_message, lambda *_: print(flush=True)
client.connect("127.0.0.1", int(sys.argv[1]))
client.subscribe("mixres/default/up/+/batch")
client.loop_forever()
print((len(times) - 1) / (times[-1] - times[0]))
"""
FLOOR_SUBSCRIBER = """
import os, sys, time
import pyarrow as pa, pyarrow.parquet as pq
from paho.mqtt.client import CallbackAPIVersion, Client
times, group, client = [], [], Client(CallbackAPIVersion.VERSION2)
def on_message(_, __, message):
    times.append(time.perf_counter())
    group.append(pq.ParquetFile(pa.BufferReader(message.payload)).read(use_threads=False))
    is_last = len(times) == int(sys.argv[2])
    if is_last or times[-1] - times[-len(group)] > 0.25:
        with open(f"{sys.argv[3]}/{len(times)}.parquet", "wb") as file:
            pq.write_table(pa.concat_tables(group).combine_chunks(), file, compression="zstd")
            file.flush()
            os.fsync(file.fileno())
        group.clear()
    if is_last:
        client.disconnect()
client.on_message, client.on_subscribe = on_message, lambda *_: print(flush=True)
client.connect("127.0.0.1", int(sys.argv[1]))
client.subscribe("mixres/default/up/+/batch")
client.loop_forever()
print(len(times) / (time.perf_counter() - times[0]))
"""
"""The least that any ingest must do: it checks nothing, recognises no repeat, keeps no log and sends no receipt."""


def template(wearer, seconds, resolution):
    """Return the packed rows of a synthetic wearable's first batch of `seconds`."""
    count = max(1, round(seconds / SENSOR.window_seconds))
    bouts = [synthetic.bout(str(wearer), wearer + number) for number in range(count // 12 + 1)]
    pieces = [(label, piece) for label, samples in bouts for piece in np.split(samples, 12, axis=1)][:count]
    windows = [
        Window(Origin(wearer, 128 * index, 128, 1_700_000_000_000_000 + 2_560_000 * index, None, label), piece)
        for index, (label, piece) in enumerate(pieces)
    ]
    return pack_rows(pa.table(summary_rows(parse_resolution(resolution).summarise(windows, SENSOR))), SENSOR)


def batch_of(wearer, number, first_rows):
    """Return one of a wearable's batches. It has the values of the first, in windows that are so many batches later."""
    rows, windows = first_rows, number * len(first_rows)
    for name, step in (("start", 128), ("time", 2_560_000)):
        moved = pa.array(rows[name].cast(pa.int64()).to_numpy() + step * windows, rows[name].type)
        rows = rows.set_column(rows.column_names.index(name), name, moved)
    return encode_batch(BatchHeader(table="summaries", epoch=f"{wearer:016x}", number=number, stream=SENSOR), rows)


class Devices:
    """A thousand MQTT connections that send ready-made batches, so that making the load costs little."""

    def __init__(self, port, seconds, resolution):
        self._templates = [template(wearer, seconds, resolution) for wearer in range(DEVICES)]
        self.windows = len(self._templates[0])
        self.batch_bytes = round(np.mean([len(batch_of(own, 0, rows)) for own, rows in enumerate(self._templates)]))
        self._numbers = itertools.count()
        self._selector, self._sockets = selectors.DefaultSelector(), []
        for device in range(DEVICES):
            connection = socket.create_connection(("127.0.0.1", port))
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            hello = packet(CONNECT << 4, text("MQTT") + b"\4\2\xff\xff" + text(f"d{device}"))
            connection.sendall(
                hello + packet(SUBSCRIBE << 4 | 2, b"\0\1" + text(f"mixres/default/down/d{device}/+") + b"\0")
            )
            self._selector.register(connection, selectors.EVENT_READ, (device, buffer := bytearray()))
            self._sockets.append(connection)
            while not any(first_byte >> 4 == SUBACK for first_byte, _ in list(take_packets(buffer))):
                buffer += connection.recv(1000)

    def close(self):
        """Close every connection."""
        for connection in self._sockets:
            connection.close()

    def prepare(self, count):
        """Return the next `count` batches, each as its device's number and its MQTT packet."""
        prepared = []
        for turn, device in (divmod(next(self._numbers), DEVICES) for _ in range(count)):
            payload = batch_of(device, turn, self._templates[device])
            prepared.append((device, packet(PUBLISH << 4, text(f"mixres/default/up/d{device}/batch") + payload)))
        return prepared

    def blast(self, prepared):
        """Send the batches without waiting for receipts."""
        for device, message in prepared:
            self._sockets[device].sendall(message)

    def deliver(self, prepared, rate=None):
        """Send the batches, and return how many were stored a second and the seconds that each waited for its receipt.

        A device awaits its receipt before it sends again. At a given `rate`, a wait counts from when the batch was due,
        so that a stall cannot hide itself.
        """
        due, waits, sent, began = {}, [], 0, time.perf_counter()
        while len(waits) < len(prepared):
            now = time.perf_counter()
            while (
                sent < len(prepared)
                and (device := prepared[sent][0]) not in due
                and (not rate or began + sent / rate <= now)
            ):
                self._sockets[device].sendall(prepared[sent][1])
                due[device], sent = began + sent / rate if rate else now, sent + 1
            assert now - min(due.values(), default=now) < 120, "a receipt never came"
            for key, _ in self._selector.select(0.01):
                device, buffer = key.data
                buffer += key.fileobj.recv(65536)
                for _, body in take_packets(buffer):
                    assert b'"status":"stored"' in after_topic(body), body
                    waits.append(time.perf_counter() - due.pop(device))
        return len(prepared) / (time.perf_counter() - began), waits


def rate_of(subscriber, devices, port, prepared, folder):
    """Return the batches a second that one of the plain subscribers takes, when they are all sent at once."""
    command = [sys.executable, "-c", subscriber, str(port), str(len(prepared)), folder]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        try:
            process.stdout.readline()
            devices.blast(prepared)
            return float(process.communicate(timeout=120)[0])
        finally:
            process.kill()


@contextmanager
def ingest(broker, fleet, peaks):
    """Run `ingest serve` for the length of the block, and then append its peak memory in MB to `peaks`."""
    flags = ["--broker", broker.url, "--http", 0, "--fleet", fleet, "--json"]
    with started("ingest", "serve", *flags, stdout=subprocess.PIPE) as process:
        process.stdout.readline()
        yield
        peaks.append(
            int(Path(f"/proc/{process.pid}/status").read_text().partition("VmHWM:")[2].split()[0]) * 1024 / 1e6
        )


def print_large_fleet(figures, seconds):
    """Print what a far larger fleet of such devices would need, by arithmetic on the measured figures."""
    load, rate = LARGE_FLEET / seconds, figures["stored_per_s"]
    stored_bytes = 86_400 * load * figures["windows_per_batch"] * figures["stored_bytes_per_window"]
    minutes = [round(60 * load / (workers * rate - load)) if workers * rate > load else "never" for workers in (1, 2)]
    rows = [
        ("Mbit/s of batches", round(8 * load * figures["batch_bytes"] / 1e6)),
        ("one worker's load", f"{load / rate:.0%}"),
        ("minutes to clear an hour's outage, with one worker", minutes[0]),
        ("the same with two, if they scale", minutes[1]),
        ("GB stored a day", round(stored_bytes / 1e9)),
    ]
    print_table(("", ""), rows, title=f"By arithmetic, for {LARGE_FLEET:,} devices:")


def main(folder, seconds, resolution):
    """Measure batches of `seconds` of signal: first on an empty store, and then on one that is ten times as large."""
    resource.setrlimit(resource.RLIMIT_NOFILE, (2 * DEVICES + 500, resource.getrlimit(resource.RLIMIT_NOFILE)[1]))
    settings, fleet, peaks = "allow_anonymous true\nmax_queued_messages 1000000", folder / "fleet", []
    with Mosquitto(folder, settings) as broker, closing(Devices(broker.port, seconds, resolution)) as devices:
        first = devices.prepare(ROUND_BATCHES)
        bare = rate_of(BARE_SUBSCRIBER, devices, broker.port, first, folder)
        with ingest(broker, fleet, peaks):
            rate = devices.deliver(first)[0]
        shutil.copytree(fleet, folder / "one-round")
        with ingest(broker, fleet, peaks):
            waits = devices.deliver(devices.prepare(ROUND_BATCHES), rate / 2)[1]
            for _ in range(8):
                print(f"{devices.deliver(devices.prepare(ROUND_BATCHES))[0]:,.0f} batches a second", file=sys.stderr)
        # A machine's speed drifts, so the floor, the small store and the large one take turns.
        seconds_taken, floor_seconds = [0, 0], 0
        for turn in range(TURNS):
            floor_seconds += 1 / rate_of(FLOOR_SUBSCRIBER, devices, broker.port, first, folder)
            for side, each in enumerate((shutil.copytree(folder / "one-round", folder / f"copy-{turn}"), fleet)):
                with ingest(broker, each, peaks):
                    seconds_taken[side] += 1 / devices.deliver(devices.prepare(ROUND_BATCHES))[0]
    log = Store(open_storage(fleet)).summaries.log
    log.refresh()
    windows = (10 + TURNS) * ROUND_BATCHES * devices.windows
    assert sum(file.rows for file in log.files()) == windows

    figures = {
        "floor_ratio": round(floor_seconds / seconds_taken[0], 2),
        "throughput_ratio": round(TURNS / seconds_taken[0] / bare, 3),
        "stored_per_s": round(TURNS / seconds_taken[0]),
        "floor_per_s": round(TURNS / floor_seconds),
        "bare_per_s": round(bare),
        "receipt_p99_s": round(np.percentile(waits, 99), 2),
        "rss_mb": round(max(peaks)),
        "slowdown_10x": round(seconds_taken[1] / seconds_taken[0], 2),
        "batch_bytes": devices.batch_bytes,
        "windows_per_batch": devices.windows,
        "stored_bytes_per_window": round(sum(file.size for file in log.files()) / windows, 1),
    }
    title = f"{DEVICES:,} devices at {resolution}; load, broker and ingest share {os.cpu_count()} cores:"
    print_table(("", ""), figures.items(), title=title)
    print_large_fleet(figures, seconds)
    print(json.dumps(figures))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--batch-delay", type=float, default=300, help="seconds of signal in a batch")
    parser.add_argument("--resolution", default=FRUGAL)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory(prefix="mixres-bench-") as scratch:
        main(Path(scratch), arguments.batch_delay, arguments.resolution)
