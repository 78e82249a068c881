"""The bytes that live devices spend at the default batch delay, counted between them and Mosquitto."""

import tempfile
import threading
from pathlib import Path

from benchmarks.faulty_link import FaultyLink
from mixres_device.emulator import emulate, share_recordings
from mixres_device.sources.files import Recordings
from mixres_ingest import Fleet
from mixres_ingest.fleet.trust.keys import ensure_identity
from mixres_shared.windowing.settings import StreamSettings
from mixres_shared.wire.batch import BATCH_DELAY_SECONDS
from mixres_shared.wire.control import HEARTBEAT_SECONDS
from recorded import TASKS, unpack
from running import Mosquitto, started

SPEED = 15
"""The signal, the batch delay and heartbeats all run this much faster. Pings do not, which hides 4 bytes a minute."""


def live_bytes(name, resolution):
    """Replay a task through emulated devices, and return its windows and its raw, batch and total MQTT bytes."""
    task = TASKS[name]
    reading, settings = task["reading"], {"window_seconds": task["reading"].get("window_seconds")}
    source = Recordings(path=unpack(task["data"]), pattern=reading["pattern"], speed=SPEED)
    settings["rate_hz"] = reading.get("rate_hz")
    stream, sources = share_recordings(
        source,
        StreamSettings(**settings),
        stream_name=None,
        full=task["full"],
        test=task["test"],
        held_out=False,
        devices=None,
    )
    with tempfile.TemporaryDirectory(prefix="mixres-bench-") as scratch, Mosquitto(Path(scratch, "broker")) as broker:
        fleet = Fleet(Path(scratch, "fleet"))
        identity = ensure_identity(fleet.folder)
        serving = started("ingest", "serve", "--broker", broker.url, "--http", 0, "--fleet", fleet.folder)
        with serving, FaultyLink(broker.port, seed=0) as link:
            device_keys = {
                "broker": f"mqtt://127.0.0.1:{link.port}",
                "batch_delay_seconds": BATCH_DELAY_SECONDS / SPEED,
                "heartbeat_seconds": HEARTBEAT_SECONDS / SPEED,
            }
            reports = emulate(
                sources,
                stream_name=stream,
                stream_keys={"resolution": resolution, **settings},
                device_keys=device_keys,
                fleet=identity,
                state=None,
                stop=threading.Event(),
            ).values()
        assert len(fleet.dataset().windows) == sum(each.windows_sent for each in reports)
    return {
        "windows": sum(each.windows_sent for each in reports),
        "raw": sum(each.raw_bytes for each in reports),
        "batches": sum(each.wire_bytes for each in reports),
        "total": sum(size for packets in link.traffic.values() for _, size in packets),
    }
