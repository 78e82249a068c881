"""Real speech codecs, called through their own libraries.

Each takes a clip of samples and its rate, and returns the clip as a listener would get it and its payload's bytes.
"""

import ctypes
import ctypes.util
import math
from functools import cache

import numpy as np
import soxr

from running import lacking

_OPUS_VOIP, _OPUS_FRAME_SECONDS = 2048, 0.06
"""A frame is 60 ms, which is the longest that Opus codes as one and so the cheapest."""
_OPUS_BITRATE, _OPUS_COMPLEXITY, _OPUS_LOOKAHEAD = 4002, 4010, 4027
_CODEC2_MODES = {"450": 10, "700C": 8, "1300": 4, "3200": 0}
_CODEC2_HZ = 8000
_CODEC2_PEAK = 0.5
_CODEC2_DELAY = 256


@cache
def _library(name, package):
    return ctypes.CDLL(ctypes.util.find_library(name) or lacking(f"the package {package} is not installed"))


def _created(function, *arguments):
    function.restype = ctypes.c_void_p
    state = function(*arguments)
    assert state, f"{function.__name__} failed"
    return ctypes.c_void_p(state)


def _frames(clip, size, delay):
    """Return the clip as frames of 16-bit samples, with enough silence after it to push it through the codec."""
    padded = np.pad(clip, (0, delay + -(len(clip) + delay) % size))
    return np.rint(padded * 32768).clip(-32768, 32767).astype(np.int16).reshape(-1, size)


def opus(clip, rate_hz, bits_a_second):
    """Code a clip with Opus in its voice mode, at its highest complexity."""
    library, error, delay = _library("opus", "libopus0"), ctypes.c_int(), ctypes.c_int()
    size = round(_OPUS_FRAME_SECONDS * rate_hz)
    encoder = _created(library.opus_encoder_create, rate_hz, 1, _OPUS_VOIP, ctypes.byref(error))
    decoder = _created(library.opus_decoder_create, rate_hz, 1, ctypes.byref(error))
    for request in ((_OPUS_BITRATE, bits_a_second), (_OPUS_COMPLEXITY, 10), (_OPUS_LOOKAHEAD, ctypes.byref(delay))):
        assert library.opus_encoder_ctl(encoder, *request) == 0
    frames, packet, sizes = _frames(clip, size, delay.value), ctypes.create_string_buffer(4000), []
    for frame in frames:
        sizes.append(library.opus_encode(encoder, frame.ctypes, size, packet, len(packet)))
        assert library.opus_decode(decoder, packet, sizes[-1], frame.ctypes, size, 0) == size
    library.opus_encoder_destroy(encoder)
    library.opus_decoder_destroy(decoder)
    return frames.ravel()[delay.value :][: len(clip)] / 32768, sum(sizes[: math.ceil(len(clip) / size)])


def codec2(whole, rate_hz, mode):
    """Code a clip with Codec 2. It has few steps of loudness, so the clip is scaled up and back for free."""
    clip = soxr.resample(whole, rate_hz, _CODEC2_HZ)
    library, gain = _library("codec2", "codec2"), _CODEC2_PEAK / max(np.abs(clip).max(), 1e-9)
    encoder, decoder = (_created(library.codec2_create, _CODEC2_MODES[mode]) for _ in range(2))
    size, bits = library.codec2_samples_per_frame(encoder), library.codec2_bits_per_frame(encoder)
    frames, packet = _frames(gain * clip, size, _CODEC2_DELAY), ctypes.create_string_buffer(16)
    for frame in frames:
        library.codec2_encode(encoder, packet, frame.ctypes)
        library.codec2_decode(decoder, frame.ctypes, packet)
    library.codec2_destroy(encoder)
    library.codec2_destroy(decoder)
    restored = soxr.resample(np.append(frames.ravel()[_CODEC2_DELAY:], 0) / 32768 / gain, _CODEC2_HZ, rate_hz)
    return restored[: len(whole)], bits * math.ceil(len(clip) / size) / 8
