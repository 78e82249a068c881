"""Whatever the index holds, every version reads as a plain model of the rules says that it should."""

import random
import shutil

import pytest

from making import batch
from mixres_ingest.store import table, upkeep
from mixres_ingest.store.snapshot import refresh_index
from mixres_ingest.store.upkeep import Upkeep

NOON = 1706702400
SECONDS = 2.56
RESOLUTIONS = ["pool:mean/8@bits4", "wavelet:db2/2@bits2", "wavelet:db2/2@dct0.1", "wavelet:db2/2@bits16", "full"]
"""From the coarsest to the finest."""
WINDOWS = "SELECT device, recording, start // 128, resolution, subject, label FROM windows"


class Study:
    """Takes random steps on a store, and keeps each window's copies, label and wearer in dictionaries."""

    def __init__(self, seed, fleet, deliver, folder):
        self.rng, self.fleet, self.deliver, self.diary = random.Random(seed), fleet, deliver, folder / "diary.csv"
        self.best, self.own, self.wearers, self.diaries, self.number = {}, {}, {}, {}, 0

    def send(self):
        rng, self.number = self.rng, self.number + 1
        device, recording, first, count = rng.choice("ab"), rng.choice([1, 2]), rng.randrange(12), rng.randint(1, 5)
        grade, label = rng.randrange(len(RESOLUTIONS)), rng.choice([None, None, "walk", "sit"])
        options = {"recording": recording, "first": first, "count": count, "resolution": RESOLUTIONS[grade]}
        self.deliver(batch(self.number, label=label, at=NOON, **options), device=device)
        for key in ((device, recording, index) for index in range(first, first + count)):
            self.best[key], self.own[key] = max(grade, self.best.get(key, 0)), label or self.own.get(key)

    def write(self, header, whose, value, into):
        first = self.rng.randrange(12)
        end = first + self.rng.randint(1, 6)
        self.diary.write_text(f"{header}\n{whose},{value},{NOON + first * SECONDS},{NOON + end * SECONDS}\n")
        self.fleet.label(self.diary)
        into |= {(whose, index): None if value == "(unlabelled)" else value for index in range(first, end)}

    def assign(self):
        self.write("device,subject,start,end", self.rng.choice("ab"), self.rng.choice(["ann", "bo"]), self.wearers)

    def label(self):
        whose, value = self.rng.choice(["a", "ann", "bo"]), self.rng.choice(["run", "walk", "(unlabelled)"])
        self.write("subject,label,start,end", whose, value, self.diaries)

    def expected(self):
        subjects = {key: self.wearers.get((key[0], key[2]), key[0]) for key in self.best}
        return sorted(
            (*key, RESOLUTIONS[grade], subjects[key], self.diaries.get((subjects[key], key[2]), self.own[key]))
            for key, grade in self.best.items()
        )


def windows(fleet, version=None):
    return sorted(zip(*fleet.sql(WINDOWS, version=version).read_all().to_pydict().values(), strict=True))


@pytest.mark.parametrize("seed", range(2))
def test_every_version_is_right_through_commits_diaries_merges_and_stale_indexes(
    seed, fleet, deliver, open_store, tmp_path, monkeypatch
):
    monkeypatch.setattr(upkeep, "MERGE_FILES", 3)
    monkeypatch.setattr(upkeep, "SORT_BYTES", 20_000)
    for module in (table, upkeep):
        monkeypatch.setattr(module, "FILE_BYTES", 6_000)
    study, history = Study(seed, fleet, deliver, tmp_path), {}
    steps = [study.send] * 5 + [study.assign, study.label, study.label, lambda: Upkeep(open_store()).finish()]
    for step in [study.send, *study.rng.choices(steps, k=22)]:
        step()
        status = fleet.status()
        expected = study.expected()
        assert windows(fleet) == expected
        assert status["windows"] == len(expected)
        assert status["streams"][0]["unlabelled"]["windows"] == sum(each[-1] is None for each in expected)
        history[status["version"]] = expected
    Upkeep(open_store()).finish()
    assert any(map(table.is_sorted, open_store().summaries.log.files()))
    for version in list(history)[::2]:
        assert windows(fleet, version) == history[version]


@pytest.mark.parametrize("harm", ["flip", "delete", "totals", "folder"])
def test_a_damaged_index_changes_no_answer(fleet, deliver, open_store, harm):
    deliver(batch(0, label="walk"), batch(1, label="sit"))
    refresh_index(open_store())
    expected, folder = windows(fleet), fleet.folder / "store/index"
    path = folder / "totals.parquet" if harm == "totals" else next(folder.glob("*-*.parquet"))
    if harm in ("flip", "totals"):
        path.write_bytes(path.read_bytes().replace(b"walk", b"talk").replace(b"sit", b"pit"))
    else:
        path.unlink() if harm == "delete" else shutil.rmtree(folder)
    assert windows(fleet) == expected
    assert list(fleet.status()["streams"][0]["labels"]) == ["sit", "walk"]


def test_an_up_to_date_index_spares_readers_the_summaries(fleet, deliver, open_store):
    deliver(batch(0, label="walk"), batch(1, label="sit"))
    refresh_index(open_store())
    deliver(batch(2, label="sit", recording=2))
    for file in open_store().summaries.log.files()[:2]:
        (fleet.folder / "store/summaries" / file.name).unlink()
    assert fleet.status()["windows"] == 9
