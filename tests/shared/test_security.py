import stat

import pytest

from mixres_ingest.fleet.trust.keys import for_client, new_authority
from mixres_shared.security import Credentials


@pytest.mark.parametrize(("before", "after"), [(0o644, 0o600), (0o444, 0o400), (0o640, 0o640)])
def test_a_secret_that_all_can_read_is_closed_and_one_that_a_group_shares_is_not(tmp_path, caplog, before, after):
    client = for_client(new_authority("host"), "pi")
    files = {"certificate": client.certificate_pem, "key": client.key_pem, "password_file": b"s3cret\n"}
    for name, content in files.items():
        (tmp_path / name).write_bytes(content)
        (tmp_path / name).chmod(before)
    credentials = Credentials(username="pi", **{name: tmp_path / name for name in files})
    credentials.tls()
    assert credentials.password() == "s3cret"
    assert [stat.S_IMODE((tmp_path / name).stat().st_mode) for name in files] == [before, after, after]
    assert not caplog.records
