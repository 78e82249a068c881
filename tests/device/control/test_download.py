import hashlib
import random

import pytest

from mixres_device.control.download import Download
from mixres_shared.wire.documents import Manifest


@pytest.mark.parametrize("seed", range(5))
def test_a_download_survives_loss_repeats_disorder_restarts_and_a_damaged_start(tmp_path, seed):
    chance, now, asked = random.Random(seed), 0.0, 0
    model = chance.randbytes(3_000_000)
    manifest = Manifest(
        model_sha256=hashlib.sha256(model).hexdigest(), model_bytes=len(model), answers=[[0]], tolerance=1
    )
    (tmp_path / "model.fetching").write_bytes(bytes(1000 * (seed == 0)))
    download = Download(1, manifest, tmp_path / "model.onnx")
    while not (download.is_whole and (download.finish() or not download.start_again())):
        now += 10
        if fetch := download.due(now, 10**6):
            download.on_asked(fetch, now)
            offsets = [fetch.offset + number * fetch.piece_bytes for number in range(fetch.pieces)]
            asked += fetch.pieces * fetch.piece_bytes
            for offset in chance.sample(offsets * 2, 2 * len(offsets)):
                if chance.random() > 0.3:
                    download.add(offset, model[offset : offset + fetch.piece_bytes], now)
        if chance.random() < 0.1:
            download = Download(1, manifest, tmp_path / "model.onnx")
    assert (tmp_path / "model.onnx").read_bytes() == model
    assert asked < len(model) * (3 if seed == 0 else 1.6)
