"""`make bench-fleet`: a rollout to emulated devices with kill -9 in the middle, then a bad one, under a byte budget."""

import json
import subprocess
import sys
import tempfile
import time
from collections import Counter, defaultdict
from contextlib import ExitStack
from pathlib import Path

import numpy as np

from benchmarks.faulty_link import FaultyLink
from making import WEARERS_PATTERN, mean_model, write_wearers
from mixres_device.status import Status
from mixres_ingest import Fleet, import_recordings
from mixres_ingest.fleet.trust.keys import ensure_identity
from mixres_shared.terminal import print_table
from running import Mosquitto, run_json, started, wait_for

PROCESSES, DEVICES_EACH = 5, 10
BUDGET_BYTES, PERIOD_SECONDS = 300_000, 240
SPEED = 4
"""At full resolution a device then makes more than its budget, so the budget binds from start to end."""
EMULATE = """
import sys
from pathlib import Path
from mixres_device.emulator import emulate
from mixres_device.sources.synthetic import Synthetic
from mixres_shared.command_line import stop_on_signals
from mixres_shared.wire.signed import FleetIdentity

broker, speed, *names = sys.argv[1:]
emulate(
    dict.fromkeys(names, Synthetic(speed=float(speed))),
    stream_name="sensor",
    stream_keys={"resolution": "full"},
    device_keys={"broker": broker, "batch_delay_seconds": 5, "heartbeat_seconds": 30},
    fleet=FleetIdentity.read(Path("fleet")),
    state=Path("devices"),
    stop=stop_on_signals(),
)
"""


class Group:
    """Ten agents in one process, with a count of the windows that each has spooled over all the process's lives."""

    def __init__(self, folder, number, broker):
        self.names = [f"wearer-{DEVICES_EACH * number + each + 1}" for each in range(DEVICES_EACH)]
        self.spooled = Counter()
        self._folder, self._command = folder, [sys.executable, "-c", EMULATE, broker, str(SPEED), *self.names]

    def __enter__(self):
        self._process = subprocess.Popen(self._command, cwd=self._folder, stderr=subprocess.DEVNULL)
        return self

    def __exit__(self, *_):
        self._process.kill()
        self._process.wait()

    def end(self, *, gently):
        """Stop the process with SIGTERM or SIGKILL, and add up the windows that its agents last reported."""
        (self._process.terminate if gently else self._process.kill)()
        self._process.wait()
        for name in self.names:
            status = Status.decode((self._folder / "devices" / name / "status.json").read_bytes().rstrip())
            self.spooled[name] += status.streams["sensor"].windows

    def restart(self):
        """Kill the process with SIGKILL, and start it again."""
        self.end(gently=False)
        self.__enter__()


def say(text):
    """Report progress on standard error."""
    print(text, file=sys.stderr, flush=True)


def train(folder):
    """Fit a real CNN that is small enough to arrive within one period of the budget, and return its run."""
    fleet = Fleet(folder / "training")
    import_recordings(fleet, write_wearers(folder / "data"), pattern=WEARERS_PATTERN, rate_hz=50)
    (folder / "recipe.toml").write_text("steps = 200\nmodel = { widths = [24, 24, 24, 24] }")
    return run_json("trainer", "fit", "--recipe", folder / "recipe.toml", "--fleet", fleet.folder)["run"]


def windows_dropped(fleet, groups):
    """Count the holes within recordings, or the spooled windows that the store lacks if those are more."""
    starts, stored = defaultdict(list), Counter()
    for window in fleet.dataset().windows:
        starts[window.recording].append(window.start)
        stored[window.device] += 1
    holes = sum(max(own) // 128 + 1 - len(own) for own in starts.values())
    return max(holes, sum(max(0, count - stored[name]) for group in groups for name, count in group.spooled.items()))


def main(folder, stack):
    """Roll out a good model and then a bad one, and print the figures. `stack` stops the processes."""
    run, fleet = train(folder), Fleet(folder / "fleet")
    ensure_identity(fleet.folder)
    fleet.release(mean_model())
    fleet.set_policy(budget=f"{BUDGET_BYTES}/{PERIOD_SECONDS}s")
    broker = stack.enter_context(Mosquitto(folder / "broker"))
    link = stack.enter_context(FaultyLink(broker.port, seed=0))
    stack.enter_context(started("ingest", "serve", "--broker", broker.url, "--http", 0, "--fleet", fleet.folder))
    groups = [
        stack.enter_context(Group(folder, number, f"mqtt://127.0.0.1:{link.port}")) for number in range(PROCESSES)
    ]
    names = [name for group in groups for name in group.names]

    def until(number, condition):
        return wait_for(lambda: time.sleep(0.5) or (condition(own := fleet.releases()[number - 1]) and own), 900)

    until(1, lambda release: len(release["running"]) == len(names))
    say("All run release 1. Rolling out a CNN")
    began = time.monotonic()
    # The run was fitted on another store, so this one has no held-out windows to compare it with release 1 on.
    flags = ["--force", "--stages", 20, "--soak", "5s", "--wait", 0]
    signed = run_json("trainer", "deploy", run, *flags, "--fleet", fleet.folder)
    until(2, lambda release: release["stage"] == 2 and len(release["fetching"]) > len(names) / 2)
    for group in groups:
        time.sleep(8)
        say(f"kill -9 to {group.names[0]} and nine others")
        group.restart()
    good = until(2, lambda release: release["state"] != "rolling out" and not release["offline"])
    rollout_seconds = time.monotonic() - began

    say("Rolling out a model that does not reproduce its known answers")
    fleet.release(mean_model(flaw="random"), stages=[20], soak_seconds=5)
    bad = until(3, lambda release: release["halted"])
    time.sleep(max(10, began + 1.1 * PERIOD_SECONDS - time.monotonic()))
    ended = time.monotonic()
    fleet.set_policy(budget="none")
    wait_for(
        lambda: (
            time.sleep(3)
            or all(each["overdue_seconds"] < 10 and each["policy"] == 2 for each in fleet.status()["devices"])
        ),
        600,
    )
    for group in groups:
        group.end(gently=True)

    periods = np.arange(began, ended - PERIOD_SECONDS, 2.0)
    spent = np.array([[link.spent(name, start, PERIOD_SECONDS) for start in periods] for name in names]) / BUDGET_BYTES
    predictions, devices = fleet.predictions(), fleet.status()["devices"]
    ran_bad = {each["device"] for each in predictions.to_pylist() if each["release"] == 3} | set(
        fleet.releases()[2]["running"]
    )
    rows = [
        ("model bytes", signed["model_bytes"]),
        ("seconds until all ran it", round(rollout_seconds)),
        ("devices that refused the bad one", len(fleet.releases()[2]["failed"])),
        ("devices that were never sent it", len(bad["later"])),
        ("windows stored", sum(each["windows"] for each in devices)),
        ("windows without a prediction", sum(each["counts"].get("unclassified", 0) for each in devices)),
        ("budget spent in a period", f"{spent.min():.1%} to {spent.max():.1%}"),
    ]
    print_table(("", ""), rows)
    figures = {
        "devices": len(devices),
        "updated_share": sum(each["releases"]["sensor"] == good["number"] for each in devices) / len(names),
        "windows_dropped": windows_dropped(fleet, groups),
        "bad_releases_run": len(ran_bad),
        "budget_error": round(float(np.abs(spent - 1).max()), 4),
    }
    print(json.dumps(figures))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory(prefix="mixres-bench-") as scratch, ExitStack() as stack:
        main(Path(scratch), stack)
