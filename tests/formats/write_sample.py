"""Writes a sample of today's formats. Run it once for each new format version, and never change an older sample.

PYTHONPATH=tests python tests/formats/write_sample.py tests/formats/2
"""

import sys
from datetime import UTC, datetime
from pathlib import Path

import numpy as np

import mixres_device
from making import SENSOR, mean_model, summaries, write_config, write_csv
from mixres_device.spool.spool import Lane, Spool
from mixres_ingest import Fleet
from mixres_shared.wire.signed import FleetIdentity
from mixres_trainer import Run
from mixres_trainer.runs import save_run
from running import serving

RESOLUTIONS = ("full", "wavelet:db2/3", "pool:minmax/16", "lowpass:10", "bands:4x2")


def write_sample(target):
    """One recording at every resolution, a release and its predictions, and a spool that still holds five rows."""
    fleet = Fleet(target / "fleet")
    fleet.release(mean_model(), stream="sensor")
    time = np.arange(128) / 50
    write_csv(target / "recording.csv", [1 + np.sin(3 * time), np.cos(20 * time), time])
    source = {"type": "recordings", "path": "recording.csv", "rate_hz": 50}
    streams = {"sensor": {"source": source}}
    streams |= {text.partition(":")[0]: {"source": source, "resolution": text} for text in RESOLUTIONS}
    keys = {"release_key": FleetIdentity.read(fleet.folder).release_key}
    with serving(fleet) as url:
        mixres_device.run(write_config(target, streams, broker=url, **keys))
    write_config(target, streams, **keys)

    spool, lane = Spool(target / "state/spool", max_bytes=10**6, batch_delay_seconds=300), Lane("summaries", SENSOR, "")
    spool.append(lane, summaries(3, label="sealed"))
    spool.tend(seal_all=True)
    spool.append(lane, summaries(2, first=3, label="journalled"))

    facts = {"stream": "sensor", "store_version": "1.0", "view": "waveform", "labels": ["low", "high"]}
    config = {"model": "cnn", "steps": 1, "seed": 0, "test": None, "full_only": False}
    scores = {"accuracy": 0.5, "accuracy_by_resolution": {"full": 0.5}, "onnx_max_error": 0}
    counts = {"train_windows": {"full": 2}, "test_windows": 2, "test_split": "subject=1"}
    run = Run(folder=target / "run", created=datetime.now(UTC), config=config, **facts, **scores, **counts)
    save_run(run, {"model.onnx": mean_model()})
    for path in (*target.rglob("*.lock"), fleet.folder / "release-key.pem"):
        path.unlink()


if __name__ == "__main__":
    Path(sys.argv[1]).mkdir()
    write_sample(Path(sys.argv[1]))
