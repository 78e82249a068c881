from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from mixres_shared.recordings import ReadOptions, open_recording


@pytest.fixture
def read(tmp_path):
    """Reads a whole recording, from a path or from text or bytes that it first saves."""

    def read(content, **options):
        path = content if isinstance(content, Path) else tmp_path / "recording.csv"
        if not isinstance(content, Path):
            path.write_bytes(content.encode() if isinstance(content, str) else content)
        recording = open_recording(path, ReadOptions(**options))
        blocks = list(recording.blocks())
        timed, labelled = blocks[0].times is not None, blocks[0].labels is not None
        return SimpleNamespace(
            **vars(recording),
            samples=np.concatenate([block.samples for block in blocks], axis=1),
            times=np.concatenate([block.times for block in blocks]) if timed else None,
            labels=[label for block in blocks for label in block.labels] if labelled else None,
            block_sizes=[block.samples.size for block in blocks],
            warned=" | ".join(recording.warnings),
        )

    return read
