"""Other ways to send a device's windows. Only their payload counts: no container, label, time or identity.

Each takes one device's windows, [windows, channels, samples], with their unpadded lengths. It gives the windows as
the cloud would restore them, or None if nothing is lost, and their total bytes.
"""

import json
from functools import partial

import numpy as np
import pyarrow as pa

from benchmarks import speech_codecs
from mixres_shared.signal.interpolation import resample

_FULL_SCALE = np.array([16.0] * 3 + [np.radians(2000)] * 3)[:, None]
"""The widest ranges of a usual motion sensor, in g and rad/s, which 16-bit samples span."""
_USED_SCALE = np.array([4.0] * 3 + [8.0] * 3)[:, None]
"""The narrower ranges that people's movements reach, which 8-bit samples span."""


def pcm(windows, lengths):
    """Send plain 16-bit samples."""
    return None, 2 * windows.shape[1] * lengths.sum()


def flac(windows, lengths):
    """Send each clip as FLAC frames."""
    return None, by_clip(speech_codecs.flac, windows, lengths)[1]


def by_clip(codec, windows, lengths):
    """Send each clip, without its padding, through one of `speech_codecs`."""
    restored, total = np.zeros_like(windows), 0
    for window, own, length in zip(windows, restored, lengths, strict=True):
        own[0, :length], size = codec(window[0, :length])
        total += size
    return restored, total


def json_lines(windows, lengths):
    """Send one JSON object for each sample, with four decimals."""
    samples = (each for window, length in zip(windows, lengths, strict=True) for each in window.T[:length].round(4))
    lines = (dict(zip(("ax", "ay", "az", "gx", "gy", "gz"), each.tolist(), strict=True)) for each in samples)
    return None, sum(len(json.dumps(line, separators=(",", ":"))) for line in lines)


def zstd(windows, _):
    """Send 16-bit samples under zstd. Their steps are under 0.0005 g and 0.0011 rad/s, which counts as no loss."""
    return None, _stored(windows, np.int16)[1]


def decimated(factor, windows, _):
    """Send one sample in every `factor`, in 8 bits under zstd, and interpolate the others."""
    kept, size = _stored(windows[..., factor // 2 :: factor], np.int8)
    return np.stack([resample(each, windows.shape[2:]) for each in kept]), size


def statistics(kind, windows, _):
    """Send each channel's mean, deviation, minimum and maximum, restored as a sine with a pulse to each extreme."""
    found, size = _stored(np.stack([each(windows, axis=2) for each in (np.mean, np.std, np.min, np.max)], 2), kind)
    (mean, deviation, least, most), (_, channels, length) = np.split(found, 4, axis=2), windows.shape
    cycles = 3 + np.arange(channels)[:, None]
    restored = (mean + np.sqrt(2) * deviation * np.sin(2 * np.pi * cycles * np.arange(length) / length)).clip(
        least, most
    )
    restored[..., length // 3 : length // 3 + 3], restored[..., 2 * length // 3 : 2 * length // 3 + 3] = most, least
    return restored, size


def _stored(values, kind):
    """Return the values rounded to integers of `kind` and back, and their least size under zstd in several layouts."""
    most = np.iinfo(kind).max
    step = (_FULL_SCALE if kind == np.int16 else _USED_SCALE) / most
    codes = np.rint(values / step).clip(-most, most).astype(kind)
    orders = [codes.transpose(axes).ravel() for axes in ((1, 0, 2), (1, 2, 0))]
    orders += [np.diff(each, prepend=kind(0)) for each in orders]
    layouts = orders + [each.view(np.uint8).reshape(len(each), -1).T for each in orders]
    return codes * step, min(len(pa.Codec("zstd", 19).compress(each.tobytes())) for each in layouts)


CODEC2 = "Codec 2, 700C"
RIVALS = {
    "speech": {
        "16-bit PCM": pcm,
        "FLAC": flac,
        **{
            f"Opus, {rate} kbit/s": partial(by_clip, partial(speech_codecs.opus, bits_a_second=1000 * rate))
            for rate in (12, 6)
        },
        **{f"Codec 2, {mode}": partial(by_clip, partial(speech_codecs.codec2, mode=mode)) for mode in ("700C", "450")},
    },
    "motion": {
        "JSON per sample": json_lines,
        "16-bit samples, zstd": zstd,
        **{f"Decimation, 1 in {factor}": partial(decimated, factor) for factor in (4, 8, 16)},
        "Statistics, 16 bits": partial(statistics, np.int16),
        "Statistics, 8 bits": partial(statistics, np.int8),
    },
}
LOSSLESS = {"16-bit PCM", "FLAC", "JSON per sample", "16-bit samples, zstd"}
