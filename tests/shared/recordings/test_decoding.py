import gzip

import pytest

from mixres_shared.errors import MixresError
from mixres_shared.recordings.decoding import open_decoded
from mixres_shared.recordings.formats.text import read_rows

ENCODINGS = ["utf-8", "utf-8-sig", "utf-16", "utf-32", "cp1252"]


@pytest.fixture
def decoded(tmp_path):
    def decoded(content):
        (tmp_path / "text").write_bytes(content)
        with open_decoded(tmp_path / "text") as file:
            return file.read().removeprefix("\ufeff")

    return decoded


@pytest.mark.parametrize("encoding", ENCODINGS)
@pytest.mark.parametrize("text", ["", "°C\n1.\n", "0.5,é\n" * 40_000, "# ±2g — “raw” €\n" + "\0" * 600], ids=len)
def test_text_that_is_nothing_like_prose_decodes_rightly(decoded, text, encoding):
    assert decoded(text.encode(encoding)) == text


def test_utf_8_that_is_mostly_symbols_is_not_taken_for_windows_1252(decoded):
    assert decoded("−1.08\t−1.59\n".encode()) == "−1.08\t−1.59\n"


@pytest.mark.parametrize("encoding", ENCODINGS)
@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_the_first_letter_beyond_ascii_may_come_late_and_across_two_blocks(decoded, encoding, pack):
    text = "1,sit\n" * 43_690 + "caf" + "é\n2,€\n"
    assert text.index("é") == 2**18 - 1
    assert decoded(pack(text.encode(encoding))) == text


def test_a_header_in_an_unknown_encoding_leaves_the_numbers_readable_and_draws_a_warning(read):
    result = read("加速度、横,y\n1.5,2\n3,4\n".encode("shift_jis"), rate_hz=1)
    assert result.samples.tolist() == [[1.5, 3], [2, 4]]
    assert "not UTF-8" in result.warned


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be"])
def test_utf_16_without_a_byte_order_mark_is_refused_rather_than_misread(read, tmp_path, encoding):
    with pytest.raises(MixresError):
        read("x,y\n1,2\n3,4\n".encode(encoding), rate_hz=1)
    with pytest.raises(MixresError, match="save it as UTF-8"):
        read_rows(tmp_path / "recording.csv")
