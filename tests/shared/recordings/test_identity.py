import hashlib
import unicodedata

import numpy as np
import pytest
import soundfile

from mixres_shared.recordings import ReadOptions
from mixres_shared.recordings.collection import Entry, find_recordings
from mixres_shared.recordings.identity import Sighted
from mixres_shared.windowing.windower import open_capture

NOISE, OTHER = np.random.default_rng(0).uniform(-0.5, 0.5, (2, 400))
SILENCE = np.zeros(400)


def table(samples):
    return "time,x\n" + "".join(f"{at / 50},{value:.4f}\n" for at, value in enumerate(samples))


@pytest.fixture(params=["take.csv", "take.wav"])
def path(request, tmp_path):
    return tmp_path / request.param


@pytest.fixture
def see():
    """Open a file, having written any samples to it, and return its id. Each version is remembered as JSON."""
    memory = set()

    def earlier(key):
        return [each for each in map(Sighted.model_validate_json, memory) if each.key == key]

    def see(path, *parts, subject="anna"):
        if parts and path.suffix == ".wav":
            soundfile.write(path, np.concatenate(parts), 8000)
        elif parts:
            path.write_text(table(np.concatenate(parts)))
        capture = open_capture(Entry(path, {"subject": subject}), ReadOptions(), earlier)
        memory.add(capture.sighted.model_dump_json())
        assert not any(word in "".join(memory) for word in ("take", "anna"))
        return capture.identity

    return see


def test_a_file_that_grows_keeps_the_id_of_its_first_digest(see, path):
    first = see(path, NOISE[:100])
    assert first == int.from_bytes(hashlib.sha256(path.read_bytes()).digest()[:8], signed=True)
    assert [see(path, NOISE[:length]) for length in (100, 200, 400, 200)] == [first] * 4


def test_a_table_may_have_ended_in_the_middle_of_a_line(see, tmp_path):
    path, ids = tmp_path / "take.csv", set()
    for length in (500, 503, 509, 1000, None):
        path.write_text(table(NOISE)[:length])
        ids.add(see(path))
    assert len(ids) == 1


def test_a_wav_file_may_be_finished_with_its_true_length_and_a_closing_chunk(see, tmp_path):
    soundfile.write(path := tmp_path / "take.wav", NOISE, 8000)
    whole = path.read_bytes()
    path.write_bytes(whole[:40] + b"\xff" * 4 + whole[44:301])
    first = see(path)
    path.write_bytes(whole + b"LIST\4\0\0\0INFO")
    assert [see(path), see(path, NOISE, OTHER)] == [first] * 2


@pytest.mark.parametrize(
    "versions",
    [
        [[SILENCE], [SILENCE, NOISE]],
        [[SILENCE, NOISE], [SILENCE, OTHER, NOISE]],
        [[NOISE], [OTHER, NOISE]],
        [[NOISE[:3]], [NOISE]],
    ],
    ids=["silence", "leading-silence", "another-take", "too-short-to-tell"],
)
def test_different_files_of_one_name_never_join(see, path, versions):
    assert len({see(path, *parts) for parts in versions}) == 2


def test_files_that_part_ways_after_a_common_start_are_two_recordings(see, path):
    assert see(path, NOISE) == see(path, NOISE, OTHER) != see(path, NOISE, NOISE, OTHER)


def test_the_file_of_another_subject_is_another_recording(see, path):
    assert see(path, NOISE) != see(path, NOISE, OTHER, subject="ben")


def test_a_subject_in_a_path_has_its_accents_composed(tmp_path):
    (tmp_path / unicodedata.normalize("NFD", "José.csv")).touch()
    assert find_recordings(tmp_path, "{subject}.csv")[0].fields == {"subject": "Jos\u00e9"}
