"""`make bench-device`: the agent's speed and memory on one core, for sound and for a motion sensor."""

import json
import os
import platform
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path

import numpy as np
import psutil
import pywt
import soundfile
import soxr
from numpy.lib.stride_tricks import sliding_window_view

from making import audio, sensor, write_config, write_csv
from mixres_device.capture.feed import Feed
from mixres_device.config import load_config
from mixres_device.control.controller import Controller
from mixres_device.inference.hooks import Hooks
from mixres_device.inference.runner import ModelRunner
from mixres_device.spool.spool import Spool
from mixres_ingest import Fleet, import_recordings
from mixres_shared import synthetic
from mixres_shared.signal.resolution import parse_resolution
from mixres_shared.stream import Origin, Window
from mixres_shared.terminal import print_table
from mixres_shared.wire.signed import FleetIdentity
from running import run_json, serving, started

SIX = ("acc_x", "acc_y", "acc_z", "gyro_x", "gyro_y", "gyro_z")
STREAMS = {"audio": audio(16_000, 16_000), "sensor": sensor(256, SIX, 100)}
RESOLUTIONS = {
    "audio": ("full", "wavelet:db2/3", "pool:mean/8", "lowpass:240", "bands:16x16", "bands:32x32@dct2.4"),
    "sensor": ("full", "wavelet:db2/2", "pool:mean/8", "lowpass:25", "bands:8x4", "wavelet:db2/2@dct3.2"),
}
SECONDS = {"audio": 600, "sensor": 3600}
CALL_WINDOWS = {"audio": 4, "sensor": 10}
"""As many as one block of a file holds, which is what a summariser is handed during a replay."""
HOURS = 10


def signal(kind, seconds, seed=0):
    """Noisy chirps in bursts as 16-bit samples, or two synthetic wearables' axes at four decimals."""
    if kind == "sensor":
        count = round(seconds * 100)
        bouts = range(count // synthetic.BOUT_SAMPLES + 1)
        return np.vstack([np.hstack([synthetic.bout(who, n, seed)[1] for n in bouts]) for who in "ab"])[:, :count]
    times, chance = np.arange(round(seconds * 16_000)) / 16_000, np.random.default_rng(seed)
    voice = np.sin(2 * np.pi * (300 + 200 * seed) * (times + 0.1 * np.sin(3 * times))) * (np.sin(5 * times) > 0)
    return np.rint(3000 * voice + chance.normal(0, 200, len(times)))[None] / 32768


def write_recording(path, kind, samples):
    path.parent.mkdir(parents=True, exist_ok=True)
    if kind == "sensor":
        return write_csv(
            path.with_suffix(".csv"), np.vstack([np.arange(samples.shape[1]) / 100, samples]), ("time_s", *SIX)
        )
    soundfile.write(path.with_suffix(".wav"), samples[0], 16_000, "PCM_16")
    return path.with_suffix(".wav")


def realtime_factor(folder, kind, recording, resolution):
    """Seconds of signal over the seconds from opening the file to its last batch being sealed on disk."""
    stream = {"source": {"type": "recordings", "path": recording}, "resolution": resolution}
    config = load_config(write_config(folder, {kind: stream | {"window_seconds": STREAMS[kind].window_seconds}}))
    spool, stop = Spool(folder / "spool", max_bytes=10**9, batch_delay_seconds=300), threading.Event()
    began = time.perf_counter()
    control = Controller(config, spool)
    inference = ModelRunner(spool, control.releases, Hooks(config, None, spool.counters, stop), stop)
    feed = Feed(kind, config, spool, control, inference, stop)
    feed.run()
    spool.close()
    elapsed = time.perf_counter() - began
    assert spool.waiting_rows() == SECONDS[kind] // STREAMS[kind].window_seconds
    return SECONDS[kind] / elapsed


def bare_call(kind, resolution):
    """The library call that does a method's arithmetic on [windows, channels, samples], and nothing else."""
    method, stream = parse_resolution(resolution).method, STREAMS[kind]
    size = 512 if kind == "audio" else 32
    taper = np.hanning(size)
    return {
        "full": lambda x: np.rint(x * (32768 if kind == "audio" else 10_000)).astype(np.int32),
        "wavelet": lambda x: pywt.wavedec(x, method.wavelet, level=method.levels)[0],
        "pool": lambda x: x.reshape(*x.shape[:-1], -1, method.width).mean(axis=-1),
        "lowpass": lambda x: soxr.resample(x.reshape(-1, x.shape[-1]).T, stream.rate_hz, method.rate),
        "bands": lambda x: np.abs(np.fft.rfft(sliding_window_view(x, size, -1)[..., :: size // 4, :] * taper)) ** 2,
    }[method.name]


def overhead_ratio(kind, resolution, count):
    """The whole summariser, quantising included, over the bare call on the same windows. The best of 300 turns each."""
    stream, parsed, bare = STREAMS[kind], parse_resolution(resolution), bare_call(kind, resolution)
    stacked = np.stack(np.split(signal(kind, count * stream.window_seconds), count, axis=1))
    windows = [Window(Origin(0, 0, 1), samples) for samples in stacked]
    best = [np.inf, np.inf]
    for _ in range(300):
        for side, call in enumerate((lambda: parsed.summarise(windows, stream), lambda: bare(stacked))):
            began = time.perf_counter()
            call()
            best[side] = min(best[side], time.perf_counter() - began)
    return best[0] / best[1]


def deploy_models(folder, fleet):
    """The default CNN for each stream. What it has learned makes no difference to its memory."""
    for kind, stream in STREAMS.items():
        for take in range(6):
            write_recording(folder / kind / f"{take % 2}_{take}", kind, signal(kind, 6, take))
        options = {"pattern": "{label}_{take}.*", "window_seconds": stream.window_seconds}
        import_recordings(fleet, folder / kind, stream=kind, **options)
        run_json("trainer", "fit", "--stream", kind, "--steps", 10, "--fleet", fleet.folder)
        run_json("trainer", "deploy", "--force", "--fleet", fleet.folder)


def write_hours(folder, kind):
    """One file that lasts all the hours, so that nothing is freed by its closing."""
    piece = signal(kind, 600)
    if kind == "audio":
        with soundfile.SoundFile(folder / "long.wav", "w", 16_000, 1, "PCM_16") as file:
            for _ in range(6 * HOURS):
                file.write(piece[0])
        return folder / "long.wav"
    header, rows = write_csv(folder / "long.csv", piece, SIX).read_text().split("\n", 1)
    (folder / "long.csv").write_text(f"{header}\n{rows * 6 * HOURS}")
    return folder / "long.csv"


def memory_mb(folder, kind, recording, resolution, device_keys, core):
    """Of a real `device run` that classifies and delivers: its peak, and how far that rose after the first hour."""
    seconds = STREAMS[kind].window_seconds
    stream = {"source": {"type": "recordings", "path": recording}, "resolution": resolution, "window_seconds": seconds}
    config = write_config(folder, {kind: stream | {"rate_hz": STREAMS[kind].rate_hz}}, **device_keys)
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    first_hour = peak = None
    with started("device", "run", "--config", config, "--json", **options) as device:
        os.sched_setaffinity(device.pid, {core})
        while device.poll() is None:
            lines = Path(f"/proc/{device.pid}/status").read_text().splitlines()
            peak = next((int(line.split()[1]) * 1024 / 1e6 for line in lines if line.startswith("VmHWM")), peak)
            if first_hour is None and hours_read(device.pid, recording, folder) >= 1:
                first_hour = peak
            time.sleep(0.02)
        report = json.loads(device.stdout.read())
    assert report["predictions_sent"] == report["windows_sent"] == HOURS * 3600 // seconds
    return peak, peak - first_hour


def hours_read(pid, recording, folder):
    """By the agent's place in the file. It passes over the file once for its digest, before it spools anything."""
    if not any(folder.glob("state/spool/0*")):
        return 0
    places = [each.position for each in psutil.Process(pid).open_files() if each.path == str(recording)]
    return HOURS * max(places, default=0) / recording.stat().st_size


def main(folder):
    cores = sorted(os.sched_getaffinity(0))
    rows = {}
    os.sched_setaffinity(0, cores[:1])
    for kind, resolutions in RESOLUTIONS.items():
        recording = write_recording(folder / kind, kind, signal(kind, SECONDS[kind]))
        for resolution in resolutions:
            speed = realtime_factor(Path(tempfile.mkdtemp(dir=folder)), kind, recording, resolution)
            ratios = [overhead_ratio(kind, resolution, count) for count in (CALL_WINDOWS[kind], 1)]
            rows[kind, resolution] = [speed, *ratios]

    os.sched_setaffinity(0, cores[-1:])  # ingest runs here, and leaves the first core to the agent
    fleet = Fleet(folder / "fleet")
    deploy_models(folder / "training", fleet)
    with serving(fleet) as broker:
        keys = {"broker": broker, "release_key": FleetIdentity.read(fleet.folder).release_key}
        for kind, resolutions in RESOLUTIONS.items():
            recording = write_hours(folder, kind)
            for resolution in resolutions:
                print(f"Replaying {HOURS} hours of {kind} at {resolution}", file=sys.stderr)
                home = Path(tempfile.mkdtemp(dir=folder))
                rows[kind, resolution] += memory_mb(home, kind, recording, resolution, keys, cores[0])

    print_table(
        ("stream", "resolution", "times real time", "overhead", "overhead, one window", "peak MB", "growth MB"),
        ((*case, round(speed), *(f"{each:.1f}" for each in others)) for case, (speed, *others) in rows.items()),
        title=f"One core of this {platform.machine()} machine:",
    )
    speeds, _, _, peaks, growths = zip(*rows.values(), strict=True)
    # `full` reduces nothing, so it has no library call to stand beside. Its yardstick is rounding by a known step.
    # `dct` adds two transforms, which the method's bare call lacks.
    cosines = [row for (_, resolution), row in rows.items() if "@dct" in resolution]
    reducing = [row for (_, resolution), row in rows.items() if resolution != "full" and "@dct" not in resolution]
    figures = {
        "realtime_factor": min(speeds),
        "overhead_ratio": max(row[1] for row in reducing),
        "overhead_ratio_one_window": max(row[2] for row in reducing),
        "overhead_ratio_full": max(rows[kind, "full"][1] for kind in STREAMS),
        "overhead_ratio_dct": max(row[1] for row in cosines),
        "rss_mb": max(peaks),
        "rss_growth_mb": max(growths),
    }
    print(json.dumps({key: round(value, 2) for key, value in figures.items()}))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory(prefix="mixres-bench-") as scratch:
        main(Path(scratch))
