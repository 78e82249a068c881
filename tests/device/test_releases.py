import hashlib

import pytest
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from making import SENSOR, mean_model, sensor, write_config
from mixres_device.config import load_config
from mixres_device.releases import Releases
from mixres_ingest.trust.keys import ensure_identity, signing_key
from mixres_shared.wire.signed import Document, sign


@pytest.fixture
def signed(tmp_path):
    def signed(number, model=None, key=None, **claims):
        model = model or mean_model()
        claims = {"fleet": "default", "stream": "sensor", "content_sha256": hashlib.sha256(model).hexdigest()} | claims
        key = key or signing_key(tmp_path, ensure_identity(tmp_path))
        return sign(Document(kind="release", number=number, **claims), model, key)

    return signed


@pytest.fixture
def start(tmp_path):
    def start():
        streams = {"sensor": {"source": {"type": "synthetic"}}}
        config = load_config(write_config(tmp_path, streams, release_key=ensure_identity(tmp_path).release_key))
        config.state.mkdir(exist_ok=True)
        releases = Releases(config)
        releases.add_stream(SENSOR)
        return releases

    return start


def test_a_release_is_kept_across_restarts_and_an_older_one_is_passed_over(start, signed):
    start().offer(signed(2))
    releases = start()
    releases.offer(signed(1))
    assert releases.numbers() == {"sensor": 2}


@pytest.mark.parametrize(
    ("fault", "reason"),
    [
        ({"key": Ed25519PrivateKey.generate()}, "did not sign"),
        ({"content_sha256": "0" * 64}, "not what was signed"),
        ({"fleet": "other"}, "another fleet"),
        ({"devices": ("other",)}, "another fleet, device"),
        ({"model": b"no model"}, "onnxruntime cannot run"),
        ({"model": mean_model(sensor(channels=("a", "b")))}, "the model reads a, b"),
    ],
)
def test_a_bad_release_is_refused_with_a_reason_and_the_current_one_stays(start, signed, fault, reason):
    releases = start()
    releases.offer(signed(1))
    releases.offer(signed(2, **fault))
    assert reason in releases.refusals["sensor"].reason
    assert releases.numbers() == start().numbers() == {"sensor": 1}
