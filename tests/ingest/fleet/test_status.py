import time

import pytest
from typer.testing import CliRunner

from making import mean_model
from mixres_ingest.cli import app


def test_status_marks_devices_that_are_offline_stalled_or_behind(fleet, field):
    fleet.release(mean_model(), devices=["pi-3"])
    field.hear("pi-0", beat={"every": 10})
    field.roster.devices["pi-0"].heard -= 30
    field.hear("pi-1", beat={"stopping": True})
    field.hear("pi-2", stalled=True)
    field.hear("pi-4", beat={"overdue_seconds": 7200})
    field.hear("pi-5", idle_seconds=2, beat={"time": time.time() - 3600})
    devices = fleet.status()["devices"]
    assert [list(each["marks"]) for each in devices[:6]] == [
        ["offline"],
        ["offline"],
        ["stalled"],
        ["behind"],
        ["behind"],
        [],
    ]
    assert devices[5]["clock_offset_seconds"] == pytest.approx(-3600, abs=60)
    text = CliRunner().invoke(app, ["status", "--fleet", str(fleet.folder)]).stdout
    assert all(
        line in text for line in ("pi-3: it lacks release 1", "waited 2 hours", "pi-5: its clock is 60 min behind")
    )
