import tracemalloc

import numpy as np
import pytest
import soundfile

import mixres_device
from making import mean_model, sensor


@pytest.mark.parametrize(("suffix", "short"), [(".wav", 400_000), (".csv", 60_000)])
def test_a_long_file_takes_no_more_memory_than_a_short_one(tmp_path, suffix, short):
    (tmp_path / "model.onnx").write_bytes(mean_model(sensor(5000, ("ch0",), 1000)))

    def peak(count):
        path = tmp_path / f"{count}{suffix}"
        if suffix == ".wav":
            soundfile.write(path, np.zeros(count), 1000)
        else:
            path.write_text("ch0\n" + "0.12345\n" * count)
        tracemalloc.start()
        windows = sum(1 for _ in mixres_device.predict(tmp_path / "model.onnx", path, rate_hz=1000))
        most = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert windows == count // 5000
        return most

    assert peak(4 * short) < 1.5 * peak(short)
