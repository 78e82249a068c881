import hashlib
import io
import json
import random

import pyarrow.parquet as pq
import pytest
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from making import EPOCH, batch
from mixres_ingest.fleet.trust.keys import ensure_identity, signing_key
from mixres_shared.wire.control import Receipt
from mixres_shared.wire.message import Damaged, Invalid, NewerFormat, add_digest, check_digest
from mixres_shared.wire.signed import Document, Envelope, sign, verify
from mixres_shared.wire.transport import MAX_PAYLOAD_BYTES, Assembler, Topic, parse_topic, split


def test_a_batch_is_a_plain_parquet_file_with_a_json_header():
    file = pq.ParquetFile(io.BytesIO(batch(7, label="walk")))
    header = json.loads(file.metadata.metadata[b"mixres"])
    assert (header["format"], header["epoch"], header["number"]) == (1, EPOCH, 7)
    assert file.read()["label"].to_pylist() == ["walk"] * 3
    assert "time" not in file.schema_arrow.names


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


def test_parts_fit_hosted_brokers_and_join_in_any_order_with_repeats():
    whole = Receipt(status="stored").encode(random.Random(0).randbytes(500_000))
    parts = list(split("release", whole))
    assert max(len(piece) for _, piece in parts) <= MAX_PAYLOAD_BYTES
    assembler = Assembler(max_bytes=10**6)
    results = [assembler.add("pi", *parts[index]) for index in (4, 2, 2, 0, 3, 4, 1)]
    assert results == [None] * 6 + [("release", whole)]


def test_one_senders_parts_never_complete_anothers():
    first, second = split("batch", Receipt(status="stored").encode(bytes(150_000)))
    assembler = Assembler(max_bytes=10**6)
    assert [assembler.add("a", *first), assembler.add("b", *second)] == [None, None]


@pytest.mark.parametrize("text", ["mixres/f/up/../batch", "mixres/f/sideways/d/batch", "mixres/f/up/d", "x/f/up/d/k"])
def test_only_well_formed_topics_parse(text):
    assert parse_topic(text) is None
    assert parse_topic("mixres/f/up/d-1/batch") == Topic("f", "up", "d-1", "batch")


def test_a_signature_covers_the_document_and_the_content(tmp_path):
    identity = ensure_identity(tmp_path)
    document = Document(
        kind="release", fleet="f", stream="s", number=1, content_sha256=hashlib.sha256(b"model").hexdigest()
    )
    payload = sign(document, b"model", signing_key(tmp_path, identity))
    assert verify(payload, identity.release_key) == (document, b"model")

    envelope = Envelope.decode(payload)
    renumbered = envelope.model_copy(update={"document": envelope.document.replace('"number":1', '"number":2')})
    by_a_stranger = sign(document, b"model", Ed25519PrivateKey.generate())
    for forged in (envelope.encode(b"other"), renumbered.encode(b"model"), by_a_stranger):
        with pytest.raises(Invalid, match="sign"):
            verify(forged, identity.release_key)
