import json
from types import SimpleNamespace

import pytest
from typer.testing import CliRunner

from mixres_device.cli import app
from mixres_shared.errors import MixresError

WITHOUT_NAMES = ("empatica_e4/", "axivity/", "geneactiv/")


def test_files_from_real_devices_read_as_expected(real_data):
    folder = real_data("wild")
    for expected in json.loads((folder / "expected.json").read_text()):
        name = expected["file"]
        result = CliRunner().invoke(app, ["inspect", str(folder / name), "--json"])
        if isinstance(result.exception, MixresError) and "error" in expected["outcome"]:
            continue
        assert result.exit_code == 0, (name, result.exception)
        description = SimpleNamespace(**json.loads(result.stdout))
        assert "read" in expected["outcome"], name
        assert description.samples == expected["samples"], name
        assert description.rate_hz == pytest.approx(expected["rate_hz"], rel=0.03), name
        assert list(description.first) == pytest.approx(expected["first"]), name
        assert name.startswith(WITHOUT_NAMES) or list(description.channels) == expected["channels"], name
