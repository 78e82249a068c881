import io
import json

import pyarrow.parquet as pq
import pytest

from making import batch
from mixres_shared.wire.control import Receipt
from mixres_shared.wire.message import Damaged, NewerFormat, add_digest, check_digest


def test_the_digest_catches_a_flipped_bit_in_any_byte_and_any_truncation():
    payload = batch()
    for at in range(len(payload)):
        for damaged in (payload[:at] + bytes([payload[at] ^ 1 << at % 8]) + payload[at + 1 :], payload[:at]):
            with pytest.raises(Damaged):
                check_digest(damaged)


def test_a_label_that_looks_like_a_digest_stays_text():
    payload = batch(label='"digest":"' + "0" * 32)
    assert check_digest(payload) == json.loads(pq.read_metadata(io.BytesIO(payload)).metadata[b"mixres"])["digest"]


def test_a_newer_format_is_refused_by_name_and_an_added_key_is_not():
    header = Receipt(status="stored").header()
    assert Receipt.decode(add_digest(header.replace(b'"status"', b'"later":1,"status"'))).status == "stored"
    with pytest.raises(NewerFormat, match="format 2"):
        Receipt.decode(add_digest(header.replace(b'"format":1', b'"format":2')))
