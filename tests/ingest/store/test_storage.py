"""By default, a store is closed to other users, and S3 is reached only over TLS or on loopback."""

import os
import socket
import stat

import pytest

from making import WEARERS_PATTERN, batch, write_wearers
from mixres_ingest import MixresError, export, import_recordings
from mixres_ingest.store.storage import open_storage
from running import run_json


@pytest.fixture(autouse=True)
def usual_umask():
    before = os.umask(0o022)
    yield
    os.umask(before)


def mode(path):
    return stat.S_IMODE(path.stat().st_mode)


@pytest.mark.parametrize("first", ["init", "import", "batch"])
def test_other_users_cannot_read_a_fleet_or_its_export_however_it_began(tmp_path, fleet, deliver, first):
    if first == "init":
        run_json("ingest", "init", "--fleet", fleet.folder)
    if first == "import":
        import_recordings(
            fleet, write_wearers(tmp_path / "data", wearers=1, bouts=1), pattern=WEARERS_PATTERN, rate_hz=50
        )
    else:
        deliver(batch())
    export(fleet.dataset(), tmp_path / "out.parquet")
    assert list(map(mode, (fleet.folder, fleet.folder / "store", tmp_path / "out.parquet"))) == [0o700, 0o700, 0o600]


@pytest.mark.parametrize(("before", "after"), [(0o755, 0o700), (0o750, 0o750)])
def test_a_store_that_all_can_read_is_closed_and_one_that_a_group_shares_is_not(fleet, deliver, before, after):
    deliver(batch())
    fleet.folder.chmod(0o755)  # it may be any folder of the user's, as with `--fleet .`
    (fleet.folder / "store").chmod(before)
    assert fleet.status()["windows"] == 3
    assert (mode(fleet.folder), mode(fleet.folder / "store")) == (0o755, after)


def test_s3_without_tls_beyond_loopback_needs_a_trusted_network(fleet, monkeypatch):
    fleet.folder.mkdir()
    (fleet.folder / "store.json").write_text('{"format": 1, "url": "s3://bucket/study"}')
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        monkeypatch.delenv(name)
    for name, value in {"ACCESS_KEY_ID": "a", "SECRET_ACCESS_KEY": "b", "EC2_METADATA_DISABLED": "true"}.items():
        monkeypatch.setenv(f"AWS_{name}", value)
    with socket.create_server(("127.0.0.1", 0)) as server:

        def options(host):
            monkeypatch.setenv("AWS_ENDPOINT_URL", f"{host}:{server.getsockname()[1]}")
            return open_storage(fleet.folder).delta_options

        # mixres takes 127.1 for a name, and the C library reads it as 127.0.0.1.
        with pytest.raises(MixresError, match=r"127\.1 without TLS.*AWS_ALLOW_HTTP=true"):
            options("http://127.1")
        assert options("https://127.1")["aws_allow_http"] == "false"
        assert options("http://127.0.0.1")["aws_allow_http"] == "true"
        monkeypatch.setenv("AWS_ALLOW_HTTP", "true")
        assert options("http://127.1")["aws_allow_http"] == "true"
