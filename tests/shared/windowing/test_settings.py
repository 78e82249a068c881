import pytest

from mixres_device.config import StreamConfig


@pytest.mark.parametrize(
    ("keys", "source_rate_hz", "message"),
    [
        ({}, 0.01, "5,000 times slower"),
        ({"window_seconds": 1e-9}, 50, "window_seconds"),
        ({"hop_seconds": 0.001}, 50, "shorter than one sample"),
    ],
)
def test_a_config_with_absurd_settings_is_refused_before_anything_is_read(keys, source_rate_hz, message):
    source = {"type": "folder", "path": "inbox", "rate_hz": source_rate_hz}
    with pytest.raises(ValueError, match=message):
        StreamConfig.model_validate({"source": source, "rate_hz": 50} | keys)
