"""Writes a sample of today's formats. Run it once for each new format version, and never change an older sample.

PYTHONPATH=tests python tests/formats/write_sample.py tests/formats/2
"""

import sys
from pathlib import Path

import numpy as np

import mixres_device
from making import SENSOR, mean_model, summaries, write_config, write_csv
from mixres_device.spool.spool import Lane, Spool
from mixres_ingest import Fleet
from mixres_shared.wire.signed import FleetIdentity
from mixres_trainer import Arrays, fit
from running import serving, wait_for

RESOLUTIONS = ("full", "wavelet:db2/3", "pool:minmax/16", "lowpass:10", "bands:4x2")
SPARSE = ("wavelet:db2/1@dct0.5", "bands:4x8@dct0.5")


def write_sample(target):
    """One recording at every resolution, a release, a policy and a request, and a spool that still holds five rows."""
    fleet = Fleet(target / "fleet")
    fleet.release(mean_model())
    fleet.set_policy(budget="1GB/day")
    time = np.arange(128) / 50
    write_csv(target / "recording.csv", [1 + np.sin(3 * time), np.cos(20 * time), time])
    source = {"type": "recordings", "path": "recording.csv", "rate_hz": 50}
    streams = {"sensor": {"source": source, "ring_max_bytes": 10**5}}
    streams |= {text.partition(":")[0]: {"source": source, "resolution": text} for text in RESOLUTIONS}
    streams |= {f"dct-{text.partition(':')[0]}": {"source": source, "resolution": text} for text in SPARSE}
    keys = {"release_key": FleetIdentity.read(fleet.folder).release_key}
    with serving(fleet) as url:
        mixres_device.run(write_config(target, streams, broker=url, **keys))
        wait_for(lambda: fleet.status()["devices"][0]["last_heard"])
        fleet.request(stream="sensor", labels=["none such"])
        mixres_device.run(target / "device.toml")
    write_config(target, streams, **keys)

    spool, lane = Spool(target / "state/spool", max_bytes=10**6, batch_delay_seconds=300), Lane("summaries", SENSOR, "")
    spool.append(lane, summaries(3, label="sealed"))
    spool.tend(seal_all=True)
    spool.append(lane, summaries(2, first=3, label="journalled"))

    levels = np.repeat([-1.0, 1.0], 20)
    windows = levels[:, None, None] + np.random.default_rng(0).normal(0, 0.1, (40, 3, 128))
    data = Arrays(windows, np.where(levels > 0, "high", "low"), rate_hz=50, channels=SENSOR.channels)
    recipe = {"model": {"widths": [4, 4, 4, 4, 4]}, "optimiser": {"learning_rate": 0.03}}
    fit(data, recipe=recipe, steps=64, out=target / "run").report.unlink()
    for path in (*target.rglob("*.lock"), fleet.folder / "release-key.pem"):
        path.unlink()


if __name__ == "__main__":
    Path(sys.argv[1]).mkdir()
    write_sample(Path(sys.argv[1]))
