import json

import pytest

from mixres_shared.errors import MixresError
from mixres_shared.recordings.describe import describe

WITHOUT_NAMES = ("empatica_e4/", "axivity/", "geneactiv/")


def test_files_from_real_devices_read_as_expected(real_data):
    folder = real_data("wild")
    for expected in json.loads((folder / "expected.json").read_text()):
        name = expected["file"]
        try:
            description = describe(folder / name)
        except MixresError:
            if "error" in expected["outcome"]:
                continue
            raise
        assert "read" in expected["outcome"], name
        assert description.samples == expected["samples"], name
        assert description.rate_hz == pytest.approx(expected["rate_hz"], rel=0.03), name
        assert list(description.first) == pytest.approx(expected["first"]), name
        assert name.startswith(WITHOUT_NAMES) or list(description.channels) == expected["channels"], name
