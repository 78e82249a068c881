import re

import numpy as np
import pytest

from making import write_config, write_csv
from running import free_port, refusal


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ({"type": "serial", "port": "ttyNONE", "rate_hz": 50}, "no such port"),
        ({"type": "folder", "path": "nowhere"}, "no folder"),
        ({"type": "python", "function": "nowhere.py:read", "rate_hz": 50}, "Cannot load"),
        ({"type": "recordings", "path": "data", "rate_hz": 50}, "no channel named"),
    ],
)
def test_check_names_the_stream_whose_source_does_not_work(tmp_path, source, message):
    write_csv(tmp_path / "data/a.csv", np.eye(3))
    write_csv(tmp_path / "data/b.csv", np.eye(3), "abc")
    write_config(tmp_path, {"wrist": {"source": source}}, broker=f"127.0.0.1:{free_port()}")
    assert re.search(f"The stream 'wrist': .*{message}", refusal("device", "run", "--check", cwd=tmp_path))
