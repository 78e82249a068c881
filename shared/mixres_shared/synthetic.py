"""A made-up wearable, for trying mixres without data: a three-axis accelerometer on wearers who differ."""

import hashlib

import numpy as np

from mixres_shared.stream import Samples

CHANNELS = ("acc_x", "acc_y", "acc_z")
UNITS = ("g", "g", "g")
RATE_HZ = 50.0
BOUT_SAMPLES = 1536

# Each has its steps a second, its lean in radians, and the amplitudes in g of three harmonics on each axis.
_ACTIVITIES = {
    "resting": (0.3, 0.5, [[0.01, 0.0, 0.0], [0.01, 0.0, 0.0], [0.01, 0.0, 0.0]]),
    "walking": (1.8, 0.1, [[0.15, 0.08, 0.03], [0.10, 0.03, 0.02], [0.30, 0.12, 0.05]]),
    "stairs": (1.5, 0.3, [[0.18, 0.05, 0.06], [0.12, 0.06, 0.02], [0.30, 0.20, 0.03]]),
    "cycling": (1.3, 0.7, [[0.25, 0.04, 0.01], [0.06, 0.02, 0.01], [0.20, 0.05, 0.02]]),
    "running": (2.6, 0.2, [[0.35, 0.18, 0.08], [0.20, 0.08, 0.04], [0.75, 0.25, 0.10]]),
}
ACTIVITIES = tuple(_ACTIVITIES)


def bout(wearer: str, number: int, seed: int = 0) -> tuple[str, Samples]:
    """Return the activity of a wearer's n-th bout, and its samples, [3, BOUT_SAMPLES], in g to four decimals.

    Each wearer has a pace, a vigour, a style and a way of wearing the sensor, so a model that has seen few of them does
    badly on the next.
    """
    identity = int.from_bytes(hashlib.sha256(wearer.encode()).digest()[:8])
    activity = ACTIVITIES[number % len(ACTIVITIES)]
    cadence, lean, harmonics = _ACTIVITIES[activity]

    person = np.random.default_rng([seed, identity])
    pace, vigour = np.exp(person.normal(0, [0.1, 0.25]))
    mounting = person.normal(0, [0.35, 0.35, 0.6])
    style = np.exp(person.normal(0, 0.25, (3, 3)))
    gait = np.random.default_rng(number % len(ACTIVITIES)).uniform(0, 2 * np.pi, (3, 3))
    phases = gait + person.normal(0, 0.4, (3, 3))

    moment = np.random.default_rng([seed, identity, number])
    drift = np.interp(np.arange(BOUT_SAMPLES), np.linspace(0, BOUT_SAMPLES, 16), moment.normal(1, 0.04, 16))
    angle = 2 * np.pi * np.cumsum(cadence * pace * drift) / RATE_HZ + moment.uniform(0, 2 * np.pi)
    waves = np.sin(np.arange(1, 4)[:, None] * angle + phases[..., None])
    motion = vigour * np.einsum("ah,aht->at", np.multiply(harmonics, style), waves)
    gravity = np.array([[np.sin(lean)], [0.0], [np.cos(lean)]])
    worn = _rotation(mounting + moment.normal(0, 0.05, 3)) @ (motion + gravity)
    return activity, np.round(worn + moment.normal(0, 0.03, worn.shape), 4)


def _rotation(vector: Samples) -> Samples:
    """Return the matrix that rotates about the vector by its length in radians (Rodrigues' formula)."""
    angle = np.linalg.norm(vector)
    cross = np.cross(np.eye(3), vector / angle)
    matrix: Samples = np.eye(3) + np.sin(angle) * cross + (1 - np.cos(angle)) * cross @ cross
    return matrix
