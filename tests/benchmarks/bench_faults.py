"""`make bench-faults`: count the windows that mixres and a careful MQTT pipeline lose under the same seeded faults.

Each pipeline is real processes on its own Mosquitto: three devices, and one receiver that stores what they send.
"""

import argparse
import json
import math
import random
import resource
import sqlite3
import subprocess
import sys
import tempfile
import threading
import time
from collections import Counter, defaultdict
from contextlib import ExitStack, closing
from pathlib import Path

import numpy as np
from deltalake import DeltaTable

from benchmarks import fault_processes
from benchmarks.fault_processes import RATE_HZ, WINDOW_SECONDS, decode, fingerprint
from benchmarks.faulty_link import FaultyLink
from making import write_config
from mixres_shared.terminal import print_table
from running import Mosquitto, wait_for, words

REAL_FAULTS = (
    "kill a device",
    "kill the receiver",
    "kill the broker",
    "cut all connections",
    "stall the link",
    "stall the link, then cut it",
    "fill a device's disk",
    "fill the receiver's disk",
)
FORGED_FAULTS = ("drop", "repeat", "reorder")
"""TCP does none of these to single messages, so they test mixres alone and are no part of the comparison."""
DEVICES = ("pi-0", "pi-1", "pi-2")
SCRIPT = (sys.executable, fault_processes.__file__)


class Process:
    """A process that can be killed and started again, with what it has reported over all its lives."""

    def __init__(self, command):
        self.reports = defaultdict(dict)
        """When each window was last reported, by the report's word and then by the window's fingerprint."""
        self.log = []
        self.kills = []
        """The times at which it was killed."""
        self._command = list(map(str, command))

    def __enter__(self):
        self.is_at_work = False
        self.popen = subprocess.Popen(self._command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
        self._listener = threading.Thread(target=self._listen, args=(self.popen.stdout,))
        self._listener.start()
        return self

    def __exit__(self, *_):
        self.popen.kill()
        self.popen.wait()
        self._listener.join()

    def check_alive(self):
        """Fail, with the end of its log, if the process has ended by itself."""
        assert self.popen.poll() is None, self.log[-20:]

    def wait_until_at_work(self):
        """Wait for the process to start. Ingest exits if it finds no broker, and is started again as systemd would."""

        def is_ready():
            if not self.is_at_work and self.popen.poll() is not None:
                self.__exit__()
                assert any("Cannot use the broker" in line for line in self.log[-3:]), self.log[-20:]
                self.__enter__()
            return self.is_at_work

        wait_for(is_ready, 180)

    def restart(self):
        """Kill the process with SIGKILL, and start it again."""
        self.__exit__()
        self.kills.append(time.monotonic())
        self.__enter__()

    def limit_files(self, size):
        """Make writes past `size` bytes of any file fail, some of them part of the way, as on a full disk."""
        resource.prlimit(self.popen.pid, resource.RLIMIT_FSIZE, (size, resource.RLIM_INFINITY))

    def _listen(self, output):
        with output:
            for line in output:
                word, _, rest = line.strip().partition(" ")
                if word in ("made", "accepted", "refused", "acknowledged"):
                    self.reports[word][rest] = time.monotonic()
                else:
                    self.log.append(line)
                self.is_at_work |= word in ("accepted", "Serving")


class Pipeline:
    """Devices and a receiver, which reach their own broker through a faulty link.

    A subclass gives the commands that start them, and reads the fingerprints of the stored windows.
    """

    broker_settings = ""

    def __init__(self, folder):
        self.folder = folder
        self.broker_kills = []
        self._end = folder / "end"

    def start(self, stack, seed):
        """Start the broker, the link, the receiver and the devices. `stack` stops them."""
        self.broker = stack.enter_context(Mosquitto(self.folder, f"allow_anonymous true\n{self.broker_settings}"))
        self.link = stack.enter_context(FaultyLink(self.broker.port, seed))
        self.receiver = stack.enter_context(Process(self.receiver_command()))
        self.receiver.wait_until_at_work()
        self.devices = [stack.enter_context(Process(self.device_command(name))) for name in DEVICES]

    def target(self, fault, device):
        """Return the process that must be at work before the fault, since one that is starting has nothing to lose."""
        return self.devices[device] if "device" in fault else self.receiver

    def suffer(self, fault, device, *, room, seconds):
        """Bring about one fault. A full disk leaves `room` bytes a file, and a link's fault lasts `seconds`."""
        target = self.target(fault, device)
        target.check_alive()
        match fault:
            case "kill a device" | "kill the receiver":
                target.restart()
            case "kill the broker":
                self.broker.kill()
                self.broker_kills.append(time.monotonic())
                self.broker.start()
            case "cut all connections":
                self.link.cut()
            case "stall the link":
                self.link.stall(seconds)
            case "stall the link, then cut it":
                self.link.stall(seconds, then_cut=True)
            case "fill a device's disk" | "fill the receiver's disk":
                target.limit_files(room)
            case _:
                self.link.misbehave(fault, seconds)

    def free_disks(self):
        """Give every process its disk back."""
        for process in (self.receiver, *self.devices):
            process.limit_files(resource.RLIM_INFINITY)

    def end_sources(self):
        """Tell the devices' sources to end, after which each device sends what it holds and exits."""
        self._end.touch()

    def drain(self):
        """Wait until every device has sent all that it holds."""
        self.receiver.wait_until_at_work()
        for device in self.devices:
            while device.popen.wait(600):  # an agent whose source has ended gives up after a while, and says so
                assert any("Nothing is lost" in line for line in device.log[-3:]), device.log[-20:]
                device.restart()
        self.receiver.check_alive()

    def reported(self, word):
        """Return the fingerprints of the windows that any device reported with this word."""
        return {each for device in self.devices for each in device.reports[word]}

    def count(self):
        """Return the run's figures. `missing` is the sum of the three causes that follow it."""
        stored = Counter(self.stored())
        made, accepted, refused = map(self.reported, ("made", "accepted", "refused"))
        missing = made - stored.keys()
        lost = missing & (accepted | self.reported("acknowledged"))
        dropped, in_memory = (missing - lost) & refused, missing - lost - refused
        return {
            "made": len(made),
            "spooled": len(accepted),
            "missing": len(missing),
            "lost": len(lost),
            "refused_by_full_disk": len(dropped),
            "in_memory_at_kill": len(in_memory),
            "duplicated": stored.total() - len(stored),
            "altered": len(stored.keys() - made),
            # These two check the causes: each such window should be followed closely by the kill that explains it.
            "lost_seconds_before_broker_kill": max(
                seconds_to_kill(each.reports["acknowledged"], lost, self.broker_kills) for each in self.devices
            ),
            "in_memory_seconds_before_kill": max(
                seconds_to_kill(each.reports["made"], in_memory, each.kills) for each in self.devices
            ),
        }


def seconds_to_kill(times, windows, kills):
    """Return the longest time from the report of one of `windows` to the next kill, or 0 if none was reported.

    A report can be read up to half a second after the kill that it preceded.
    """
    waits = [
        min((kill - at for kill in kills if kill > at - 0.5), default=math.inf)
        for window, at in times.items()
        if window in windows
    ]
    return round(max([0, *waits]), 2)


class Mixres(Pipeline):
    """`device run` and `ingest serve`, on a broker that keeps nothing."""

    def receiver_command(self):
        url = f"mqtt://127.0.0.1:{self.link.port}"
        return words("ingest", "serve", "--broker", url, "--http", 0, "--fleet", self.folder / "fleet")

    def device_command(self, name):
        function, url = f"{fault_processes.__file__}:noise", f"mqtt://127.0.0.1:{self.link.port}"
        source = {"type": "python", "function": function, "arguments": {"until": self._end}, "rate_hz": RATE_HZ}
        stream = {"source": source, "window_seconds": WINDOW_SECONDS, "resolution": "full"}
        config = write_config(self.folder / name, {"noise": stream}, name=name, broker=url, batch_delay_seconds=0.3)
        return [*SCRIPT, "device", "run", "--config", config]

    def stored(self):
        """Read the store with deltalake itself, so that ingest's own reader cannot hide a repeat."""
        path = self.folder / "fleet/store/summaries"
        if not any(path.glob("_delta_log/*.json")):
            return []
        rows = DeltaTable(path).to_pyarrow_dataset().to_table(["steps", "offsets", "codes"]).to_pylist()
        return [fingerprint(decode(**row)) for row in rows]


class Rival(Pipeline):
    """paho at QoS 1 with an outbox and manual acknowledgements, on a broker that saves its queues every second.

    Mosquitto can save at every change instead, but it rewrites its whole database each time, and so never works off
    a long queue on a busy machine.
    """

    @property
    def broker_settings(self):
        # Started as root, Mosquitto would otherwise become a user who cannot write to the folder.
        persistence = f"user root\npersistence true\npersistence_location {self.folder}/\nautosave_interval 1"
        return f"{persistence}\nmax_queued_messages 1000000"

    def receiver_command(self):
        return [*SCRIPT, "subscriber", self.link.port, self.folder / "store.sqlite"]

    def device_command(self, name):
        return [*SCRIPT, "publisher", name, self.link.port, self.folder / f"{name}.sqlite", self._end]

    def stored(self):
        with closing(sqlite3.connect(self.folder / "store.sqlite")) as store:
            rows = store.execute("SELECT payload FROM windows").fetchall()
        return [fingerprint(np.frombuffer(payload, np.int16)) for (payload,) in rows]

    def drain(self):
        """Also wait until the broker has handed over its queue, which no publisher can tell."""
        super().drain()
        self.receiver.restart()
        self.receiver.wait_until_at_work()
        before = None
        while before != (before := len(self.stored())):
            time.sleep(3)


def run_faults(pipelines, faults, rounds, *, seed=0, pause_seconds=1.0):
    """Put all the pipelines through each fault once a round, in a random order, and return each one's figures.

    Faults come `pause_seconds` apart on average. A disk stays full until the next fault, and a link's fault lasts
    four pauses, so it overlaps those that follow.
    """
    chance = random.Random(seed)
    with ExitStack() as stack:
        for pipeline in pipelines:
            pipeline.start(stack, seed)
        for fault in [each for _ in range(rounds) for each in chance.sample(faults, len(faults))]:
            device, room = chance.randrange(len(DEVICES)), chance.randrange(4000)
            for pipeline in pipelines:
                pipeline.target(fault, device).wait_until_at_work()
            time.sleep(chance.uniform(0, 2 * pause_seconds))
            for pipeline in pipelines:
                pipeline.free_disks()
                pipeline.suffer(fault, device, room=room, seconds=4 * pause_seconds)
        time.sleep(pause_seconds)
        for pipeline in pipelines:
            pipeline.free_disks()
            pipeline.end_sources()
        stored_meanwhile = [len(pipeline.stored()) for pipeline in pipelines]
        for pipeline in pipelines:
            pipeline.drain()
    return [
        pipeline.count() | {"stored_during_faults": stored}
        for pipeline, stored in zip(pipelines, stored_meanwhile, strict=True)
    ]


def main(folder, rounds, seed):
    """Print the comparison, and return whether mixres kept its promise of storing each spooled window once."""
    ours, theirs = run_faults([Mixres(folder / "mixres"), Rival(folder / "rival")], REAL_FAULTS, rounds, seed=seed)
    faults = rounds * len(REAL_FAULTS)
    print_table(
        ("", "mixres", "paho at QoS 1"),
        [(key, ours[key], theirs[key]) for key in ours],
        title=f"Windows under {faults} faults, {rounds} of each kind:",
    )
    figures = {"faults": faults, **ours, "baseline_sent": theirs.pop("made")}
    figures |= {f"baseline_{key}": value for key, value in theirs.items()}
    print(json.dumps(figures))
    return not (ours["lost"] or ours["duplicated"] or ours["altered"])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--faults", type=int, default=200, help="rounded up to as many of each kind")
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory(prefix="mixres-bench-") as scratch:
        sys.exit(not main(Path(scratch), math.ceil(arguments.faults / len(REAL_FAULTS)), arguments.seed))
