"""Other ways to send a device's windows. Only their payload counts: no container, label, time or identity.

Each takes one device's windows, [windows, channels, samples], with their unpadded lengths. It gives the windows as
the cloud would restore them, and their total bytes.
"""

from functools import partial

import numpy as np
import pyarrow as pa

from benchmarks import speech_codecs
from mixres_shared.signal.interpolation import resample

_FEWEST_SAMPLES = 8
_CLIPPED = 0.001
"""Eight bits span all but this share of the values that a channel has in the full-resolution windows."""


def rivals_of(stream, held):
    """Return the rivals that suit a stream, by family, and each family from its fewest bytes up.

    `held` has the windows that the user holds at full resolution, by which a sensor's range is set.
    """
    if stream.kind == "audio":
        codec2, opus = (
            partial(each, rate_hz=round(stream.rate_hz)) for each in (speech_codecs.codec2, speech_codecs.opus)
        )
        return {
            "Codec 2": {mode: partial(by_clip, partial(codec2, mode=mode)) for mode in ("450", "700C", "1300", "3200")},
            "Opus": {
                f"{rate} kbit/s": partial(by_clip, partial(opus, bits_a_second=1000 * rate)) for rate in (6, 12, 24)
            },
        }
    span = np.quantile(held, [_CLIPPED / 2, 1 - _CLIPPED / 2], axis=(0, 2))[..., None]
    factors = [each for each in (32, 16, 8, 4, 2, 1) if stream.shape[0] >= _FEWEST_SAMPLES * each]
    return {
        "Statistics": {"8 bits": partial(statistics, span)},
        "Decimation": {f"1 in {factor}": partial(decimated, factor, span, stream.hop) for factor in factors},
    }


def by_clip(codec, windows, lengths):
    """Send each clip, without its padding, through one of `speech_codecs`."""
    restored, total = np.zeros_like(windows), 0
    for window, own, length in zip(windows, restored, lengths, strict=True):
        heard, size = codec(window[0, :length])
        own[0, : len(heard)], total = heard, total + size
    return restored, total


def decimated(factor, span, hop, windows, _):
    """Send one sample in every `factor` of the filtered signal, in 8 bits under zstd. Overlaps are sent only once."""
    length = windows.shape[2]
    kept = np.stack([resample(each, (round(length / factor),)) for each in windows])
    rounded, codes = _eight_bits(kept, *span)
    share = min(1, (hop or length) / length)
    return np.stack([resample(each, (length,)) for each in rounded]), _size(codes[..., : round(share * kept.shape[2])])


def statistics(span, windows, _):
    """Send each channel's mean, deviation, minimum and maximum, restored as a sine with a pulse to each extreme."""
    levels, level_codes = _eight_bits(np.stack([each(windows, axis=2) for each in (np.mean, np.min, np.max)], 2), *span)
    deviation, deviation_codes = _eight_bits(windows.std(axis=2, keepdims=True), 0, (span[1] - span[0]) / 2)
    (mean, least, most), (_, channels, length) = np.split(levels, 3, axis=2), windows.shape
    cycles = 3 + np.arange(channels)[:, None]
    restored = (mean + np.sqrt(2) * deviation * np.sin(2 * np.pi * cycles * np.arange(length) / length)).clip(
        least, most
    )
    restored[..., length // 3 : length // 3 + 3], restored[..., 2 * length // 3 : 2 * length // 3 + 3] = most, least
    return restored, _size(np.concatenate([level_codes, deviation_codes], 2))


def _eight_bits(values, low, high):
    """Return the values as 8 bits over this range restore them, and those bits."""
    codes = np.rint(255 * (values - low) / (high - low)).clip(0, 255)
    return low + codes * (high - low) / 255, codes.astype(np.uint8)


def _size(codes):
    """Return the least size of some bytes under zstd, in two orders, and as they are or as differences."""
    orders = [codes.transpose(axes).ravel() for axes in ((1, 0, 2), (1, 2, 0))]
    orders += [np.diff(each, prepend=np.uint8(0)) for each in orders]
    return min(len(pa.Codec("zstd", 19).compress(each.tobytes())) for each in orders)
