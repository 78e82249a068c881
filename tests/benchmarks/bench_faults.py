"""`make bench-faults`: real processes on Mosquitto, under seeded faults, beside plain paho under the same ones."""

import argparse
import json
import random
import resource
import subprocess
import sys
import tempfile
import threading
import time
from collections import Counter, defaultdict
from contextlib import ExitStack
from pathlib import Path

from deltalake import DeltaTable

from benchmarks import fault_processes
from benchmarks.faulty_link import FaultyLink
from making import write_config
from mixres_shared.terminal import print_table
from running import Mosquitto, wait_for, words

FAULTS = (
    *("kill a device", "kill ingest", "kill the broker", "cut all connections"),
    *("drop", "repeat", "reorder", "fill a device's disk", "fill ingest's disk"),
)
DEVICES = 3


class Subject:
    """A process that is started again whenever it is killed, with all that it has ever said."""

    def __init__(self, command):
        self.said = defaultdict(list)
        self._command = list(map(str, command))

    def __enter__(self):
        self.process = subprocess.Popen(self._command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
        self._listener = threading.Thread(target=self._listen, args=(self.process.stdout,))
        self._listener.start()
        self.started = time.monotonic()
        return self

    def __exit__(self, *_):
        self.process.kill()
        self.process.wait()
        self._listener.join()

    def restart(self):
        """A process that has ended by itself has failed, unless its disk is full."""
        assert self.process.poll() is None, self.said["other"][-20:]
        self.__exit__()
        self.__enter__()

    def limit_files(self, size):
        """Writes past this size fail, some of them part of the way, as on a disk that has filled up."""
        resource.prlimit(self.process.pid, resource.RLIMIT_FSIZE, (size, resource.RLIM_INFINITY))

    def _listen(self, output):
        with output:
            for line in output:
                word, _, rest = line.strip().partition(" ")
                is_report = word in ("offered", "accepted", "subscribed", "Serving")
                self.said[word if is_report else "other"].append(rest if is_report else line)
                if word == "Serving" or word == "accepted":
                    self.last_sign = time.monotonic()

    @property
    def is_at_work(self):
        return getattr(self, "last_sign", 0) > self.started


def run_faults(folder, count, seed, pause_seconds=1.0):
    chance, end, script = random.Random(seed), folder / "end", [sys.executable, fault_processes.__file__]
    # For the baseline's sake, the broker saves its queues every second, and never finds them too long.
    keeping = (
        f"persistence true\npersistence_location {folder}/\nautosave_interval 1\nmax_queued_messages 1000000\nuser root"
    )
    with ExitStack() as stack:
        broker = stack.enter_context(Mosquitto(folder, f"allow_anonymous true\n{keeping}"))
        link = stack.enter_context(FaultyLink(broker.port, seed))
        url = f"mqtt://127.0.0.1:{link.port}"
        cloud = [
            stack.enter_context(
                Subject(words("ingest", "serve", "--broker", url, "--http", 0, "--fleet", folder / "fleet"))
            ),
            stack.enter_context(Subject([*script, "baseline_subscriber", link.port, folder / "received"])),
        ]
        wait_for(lambda: cloud[0].is_at_work and cloud[1].said["subscribed"])
        devices = []
        for name in (f"pi-{number}" for number in range(DEVICES)):
            source = {"type": "python", "function": f"{script[1]}:noise", "arguments": {"until": end}, "rate_hz": 1000}
            stream = {"source": source, "window_seconds": 0.05, "resolution": "full"}
            config = write_config(folder / name, {"noise": stream}, name=name, broker=url, batch_delay_seconds=0.3)
            commands = (
                [*script, "device", "run", "--config", config],
                [*script, "baseline_publisher", name, link.port, end],
            )
            devices.append([stack.enter_context(Subject(command)) for command in commands])

        # Each kind comes once in every nine, in a random order, so that even a short run meets them all.
        plan = [fault for _ in range(count // len(FAULTS) + 1) for fault in chance.sample(FAULTS, len(FAULTS))][:count]
        filled = []
        for fault in plan:
            pair, pause, room = chance.choice(devices), chance.uniform(0, 2 * pause_seconds), chance.randrange(4000)
            pair = cloud if "ingest" in fault else pair
            if "device" in fault or "ingest" in fault:  # a process that is still starting has nothing to lose
                wait_for(lambda pair=pair: pair[0].is_at_work)
            time.sleep(pause)
            for subject in filled:
                subject.limit_files(resource.RLIM_INFINITY)
            filled = pair if fault.startswith("fill") else []
            if fault in ("kill a device", "kill ingest"):
                for subject in pair:
                    subject.restart()
            elif fault == "kill the broker":
                wait_for(lambda: cloud[0].is_at_work)  # ingest does not start without its broker
                broker.kill()
                broker.start()
            elif fault == "cut all connections":
                wait_for(lambda: cloud[0].is_at_work)
                link.cut()
            elif not filled:
                link.misbehave(fault, 4 * pause_seconds)
            for subject in filled:
                subject.limit_files(room)
        time.sleep(pause_seconds)
        for subject in filled:
            subject.limit_files(resource.RLIM_INFINITY)
        stored_meanwhile = len(stored_prints(folder))

        end.touch()
        for subject in (subject for pair in devices for subject in pair):
            while subject.process.wait(600):  # an agent whose source has ended gives up after a while, losing nothing
                assert any("Nothing is lost" in line for line in subject.said["other"][-3:]), subject.said["other"][
                    -20:
                ]
                subject.__exit__()
                subject.__enter__()
        sizes = [-1]
        while sizes[-1] != (size := (folder / "received").stat().st_size):
            sizes.append(size)
            time.sleep(3)
        assert cloud[0].process.poll() is None, cloud[0].said["other"][-20:]

    stored, received = Counter(stored_prints(folder)), Counter((folder / "received").read_text().split())
    offered, accepted = ({each for pair in devices for each in pair[0].said[word]} for word in ("offered", "accepted"))
    published = {each for pair in devices for each in pair[1].said["accepted"]}
    figures = {
        "faults": len(plan),
        "spooled": len(accepted),
        "lost": len(accepted - stored.keys()),
        "duplicated": stored.total() - len(stored),
        "altered": len(stored.keys() - offered),
        "refused_by_full_disk": len(offered - accepted - stored.keys()),
        "stored_during_faults": stored_meanwhile,
        "baseline_sent": len(published),
        "baseline_lost": len(published - received.keys()),
        "baseline_duplicated": received.total() - len(received),
    }
    return figures, Counter(plan), link.mischief


def stored_prints(folder):
    """Read by deltalake itself, and not through ingest's own reader."""
    path, columns = folder / "fleet/store/summaries", ["recording", "start", "steps", "offsets", "codes"]
    rows = (
        DeltaTable(path).to_pyarrow_dataset().to_table(columns).to_pylist()
        if any(path.glob("_delta_log/*.json"))
        else []
    )
    return [fault_processes.fingerprint(**row) for row in rows]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--faults", type=int, default=207)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory(prefix="mixres-bench-") as scratch:
        figures, faults, mischief = run_faults(Path(scratch), arguments.faults, arguments.seed)
    print_table(
        ("fault", "times", "messages"),
        ((fault, times, mischief.get(fault, "")) for fault, times in sorted(faults.items())),
    )
    ours, theirs = ("spooled", "lost", "duplicated"), ("baseline_sent", "baseline_lost", "baseline_duplicated")
    rows = [("mixres", *map(figures.get, ours)), ("paho at QoS 1", *map(figures.get, theirs))]
    print_table(("", "accepted", "lost", "duplicated"), rows)
    print(json.dumps(figures))
    sys.exit(bool(figures["lost"] or figures["duplicated"] or figures["altered"]))
