import shutil

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from making import EPOCH, SENSOR, WEARERS_PATTERN, audio, batch, stored_values, summaries, summarise, write_wearers
from mixres_device.spool.spool import Lane, Spool
from mixres_ingest import Fleet, MixresError, Selection, export_batches, import_batches, import_recordings
from mixres_shared.annotation import Annotation
from mixres_shared.signal.coarsening import coarsen, find_route
from mixres_shared.signal.resolution import parse_resolution
from mixres_shared.stream import Origin
from mixres_shared.wire.batch import BatchHeader, annotation_rows, encode_batch
from running import ROOT, refusal, run, run_json, serving

NOON = 1_706_702_400  # 2024-01-31 12:00 UTC


@pytest.fixture
def ours(tmp_path):
    return Fleet(tmp_path / "ours")


@pytest.fixture
def add(tmp_path, fleet):
    data = write_wearers(tmp_path / "data", wearers=2, bouts=2)
    return lambda **options: import_recordings(fleet, data, **{"pattern": WEARERS_PATTERN, "rate_hz": 50} | options)


@pytest.fixture
def hand_over(tmp_path, fleet, ours):
    """Exports from `fleet` to a new folder, and imports that into `ours`."""

    def hand_over(**options):
        folder = tmp_path / f"export-{len(list(tmp_path.glob('export-*')))}"
        export_batches(fleet, folder, **options)
        return import_batches(ours, folder)

    return hand_over


@pytest.fixture
def label(tmp_path, fleet):
    def label(text, **options):
        (tmp_path / "diary.csv").write_text(text)
        fleet.label(tmp_path / "diary.csv", timezone="UTC", **options)

    return label


def described(fleet, columns="device, subject, time, label, held_out, recording, start, length"):
    columns += ", list_sort(annotations) AS annotations"
    return fleet.sql(f"SELECT {columns} FROM windows ORDER BY recording, start, device").read_all().to_pylist()


def annotations(*items, number=100, edition=0):
    header = BatchHeader(table="annotations", epoch=EPOCH, number=number, stream=SENSOR, edition=edition)
    return encode_batch(header, pa.table(annotation_rows(items)))


def test_an_export_is_small_private_and_reduced_as_a_device_would(tmp_path, fleet, ours, add):
    add(test="subject=2")
    out = tmp_path / "out"
    flags = ("--what", "batches", "--resolution", "pool:mean/8", "--fleet", fleet.folder)
    assert run_json("ingest", "export", out, *flags)["resolutions"] == {"pool:mean/8@bits4": 48}
    assert [each.stat().st_mode & 0o077 for each in (out, *out.iterdir())] == [0, 0, 0]
    assert not any("fields" in pq.read_schema(each).names for each in out.iterdir())
    assert "Added 48 windows" in run("ingest", "import", out, "--fleet", ours.folder).stdout
    assert described(ours) == described(fleet)
    for full, got in zip(stored_values(fleet), stored_values(ours), strict=True):
        assert np.array_equal(got, summarise(full, "pool:mean/8", SENSOR).values(SENSOR))
    assert "stored as they are" in refusal("ingest", "import", out, "--rate", "50", "--fleet", ours.folder)
    with pytest.raises(MixresError, match="is a batch, not a recording"):
        import_recordings(ours, next(out.iterdir()))


def test_the_resolution_is_a_ceiling_and_full_resolution_goes_only_if_it_is_named(tmp_path, fleet, deliver):
    stored = ["full", "wavelet:db2/3@bits2", "wavelet:db2/3@bits12", "wavelet:db2/1", "pool:max/8"]
    deliver(*(batch(number, resolution=each) for number, each in enumerate(stored)))
    deliver(batch(9, first=3, resolution="full"))
    result = export_batches(fleet, tmp_path / "a", resolution="wavelet:db2/2@bits4")
    assert result.resolutions == {"wavelet:db2/2@bits4": 6, "wavelet:db2/3@bits2": 3, "wavelet:db2/3@bits4": 3}
    assert result.left_out == [
        "Left out 3 windows at pool:max/8@bits4, which cannot be reduced to wavelet:db2/2@bits4."
    ]
    by_default = export_batches(fleet, tmp_path / "b")
    assert (by_default.windows, by_default.reduced, "full" in by_default.resolutions) == (15, 3, False)
    assert export_batches(fleet, tmp_path / "c", resolution="full").resolutions["full"] == 6
    deliver(batch(20, stream=audio(), resolution="bands:8x8"))
    with pytest.raises(MixresError, match="No window can be exported"):
        export_batches(fleet, tmp_path / "d", resolution="pool:mean/8", stream="audio")
    assert not list(tmp_path.glob("d*"))


@pytest.mark.parametrize(
    ("fine", "coarse", "error"),
    [
        ("pool:mean/4", "pool:mean/16", 1e-6),
        ("pool:rms/4", "pool:rms/8", 1e-6),
        ("pool:max/2", "pool:max/8", 1e-6),
        ("bands:8x8", "bands:4x2", 0.02),
        ("lowpass:25", "lowpass:12.5", 0.02),
        ("wavelet:db2/1", "wavelet:db2/3", 0.1),
        ("wavelet:db2/2", "wavelet:db2/3", 0.25),
    ],
)
def test_reducing_a_summary_comes_close_to_reducing_its_samples(fine, coarse, error):
    samples = np.random.default_rng(0).normal(size=(3, 128)).cumsum(axis=1)
    summary, limit = summarise(samples, f"{fine}@bits24", SENSOR), parse_resolution(f"{coarse}@bits24")
    got = coarsen(summary, find_route(summary.resolution, limit, SENSOR), limit, SENSOR).values(SENSOR)
    wanted = summarise(samples, str(limit), SENSOR).values(SENSOR)
    assert np.std(got - wanted) <= error * np.std(wanted)


def test_a_quantiser_of_another_kind_passes_only_where_its_steps_are_no_smaller():
    samples, limit = np.random.default_rng(0).normal(size=(3, 128)), parse_resolution("wavelet:db2/2@bits3")
    for quantiser, expected in (
        ("dct3.2", "dct3.2"),
        ("fit3", "fit3"),
        ("fit3/0-a", "bits3"),
        ("dct0.01", "bits3"),
        ("step0.001", "bits3"),
    ):
        summary = summarise(samples, f"wavelet:db2/2@{quantiser}", SENSOR)
        got = coarsen(summary, find_route(summary.resolution, limit, SENSOR), limit, SENSOR)
        assert str(got.resolution.quantiser) == expected


def test_annotations_of_the_selected_windows_go_along_and_no_others(fleet, ours, deliver, label, hand_over):
    signal = (Annotation(Origin(1, start, 1), float(start), "raw") for start in range(768))
    beats = (Annotation(Origin(1, start, 0), "V", "beat") for start in (130, 700))
    guess = Annotation(Origin(1, 0, 128), "run", source="model", release=1, confidence=0.5)
    deliver(batch(count=6, at=NOON), annotations(*signal, *beats, guess))
    day = "2024-01-31 12:00"
    label(f"device,subject,start,end\npi,ann,{day}:00,{day}:10\npi,bob,{day}:10,{day}:59\n")
    label(f"subject,start,end,label\nann,{day}:00,{day}:06,walk\n")
    label(f"subject,start,end,bpm\nann,{day}:03,{day}:59,61\nbob,{day}:00,{day}:59,99\n", target="bpm")
    assert hand_over(selection=Selection(subjects=["ann"])).annotations == 2
    theirs = [
        row | {"annotations": [each for each in row["annotations"] if each["target"] != "raw"] or None}
        for row in described(fleet)
    ]
    assert described(ours) == theirs[:4]
    assert sorted(ours.sql("SELECT DISTINCT target FROM annotations").read_all()[0].to_pylist()) == [
        "beat",
        "bpm",
        "label",
    ]
    result = hand_over()
    assert (result.windows, result.already_stored, result.annotations) == (2, 4, 2)
    assert described(ours) == theirs
    label(f"subject,start,end,label\nann,{day}:00,{day}:03,(unlabelled)\nbob,{day}:10,{day}:59,sit\n")
    hand_over()
    assert [row["label"] for row in described(ours)] == [row["label"] for row in described(fleet)]
    assert [row["label"] for row in described(ours)] == [None] * 4 + ["sit"] * 2


def test_each_window_is_stored_once_and_a_correction_replaces_it(tmp_path, fleet, ours, add, hand_over):
    add()
    hand_over(selection=Selection(subjects=["1"]))
    assert (hand_over().windows, ours.status()["summaries"]) == (24, 48)
    version = ours.dataset().version
    assert (import_batches(ours, tmp_path / "export-1").windows, hand_over().already_stored) == (0, 48)
    assert ours.dataset().version == version
    assert add(hop_seconds=2).replaced
    hand_over()
    assert described(ours) == described(fleet)


def test_names_that_clash_are_refused_until_a_flag_settles_them(tmp_path, fleet, ours, deliver):
    (tmp_path / "own.parquet").write_bytes(batch(recording=2, subject="1"))
    import_batches(ours, tmp_path / "own.parquet", device="pi")
    deliver(batch(subject="1"))
    export_batches(fleet, out := tmp_path / "out")
    with pytest.raises(MixresError, match="'1', 'pi'"):
        import_batches(ours, out)
    import_batches(ours, out, prefix="clinic-")
    deliver(batch(1, subject="1"))
    export_batches(fleet, later := tmp_path / "later")
    assert import_batches(ours, later).windows == 3
    names = [(row["device"], row["subject"]) for row in described(ours)]
    assert names == [("clinic-pi", "clinic-1")] * 6 + [("pi", "1")] * 3
    with pytest.raises(MixresError, match="with --prefix clinic-"):
        import_batches(ours, later, prefix="other-")
    import_batches(third := Fleet(tmp_path / "third"), tmp_path / "own.parquet", device="pi")
    assert import_batches(third, later, same_names=True).windows == 6


def test_erased_people_neither_leave_nor_come_back(tmp_path, fleet, ours, add, hand_over):
    add()
    hand_over(selection=Selection(subjects=["1"]))
    ours.erase(subject="1")
    assert (hand_over().erased, {row["subject"] for row in described(ours)}) == (24, {"2"})
    fleet.erase(subject="2")
    assert export_batches(fleet, tmp_path / "rest").windows == 24


def test_a_card_is_imported_once_and_its_batches_are_known_over_mqtt(tmp_path, fleet, deliver):
    spool = Spool(tmp_path / "state/spool", max_bytes=10**7, batch_delay_seconds=300, device="wrist")
    for first in (0, 3, 6):
        spool.tend(seal_all=True)
        spool.append(Lane("summaries", SENSOR, "key"), summaries(3, first=first))
    delivered, waiting = spool.batches()
    payloads = [each.path.read_bytes() for each in (delivered, waiting)]
    spool.confirm(delivered)
    card = shutil.copytree(tmp_path / "state", tmp_path / "card")
    spool.close()
    (card / f"spool/0000000007-{EPOCH}-summaries-3.parquet").write_bytes(batch(7)[:-9])
    before = {path: path.read_bytes() for path in card.rglob("*") if path.is_file()}
    assert f"0000000007-{EPOCH}" in refusal("ingest", "import", card, "--fleet", fleet.folder)
    assert [row["device"] for row in described(fleet)] == ["wrist"] * 9
    assert import_batches(fleet, card / "spool").already_stored == 9
    assert [each.status for each in deliver(*payloads, device="wrist")] == ["stored"] * 2
    assert fleet.status()["summaries"] == 9
    assert before == {path: path.read_bytes() for path in card.rglob("*") if path.is_file()}


def test_an_import_works_while_ingest_serves(tmp_path, fleet, ours, add):
    add()
    export_batches(fleet, tmp_path / "out")
    with serving(ours):
        assert import_batches(ours, tmp_path / "out").windows == 48


def test_a_spool_of_format_1_takes_its_name_from_its_state_folder_or_the_flag(tmp_path, fleet, ours):
    state = ROOT / "tests/formats/1/state"
    result = import_batches(fleet, state)
    assert (result.batches, result.problems, {row["device"] for row in described(fleet)}) == (2, [], {"pi"})
    with pytest.raises(MixresError, match="--device"):
        import_batches(ours, alone := shutil.copytree(state / "spool", tmp_path / "alone"))
    import_batches(ours, alone, device="pi")
    assert described(ours) == described(fleet)


def test_a_default_target_and_source_are_left_off_the_wire_and_filled_in(fleet, deliver):
    payload = annotations(
        Annotation(Origin(1, 0, 128), "a"), Annotation(Origin(1, 0, 128), "b", source="model", release=0)
    )
    assert not {"target", "source"} & {*pq.read_schema(pa.BufferReader(payload)).names}
    deliver(payload)
    rows = fleet.sql("SELECT target, source FROM annotations ORDER BY label").read_all()
    assert rows.to_pydict() == {"target": ["label"] * 2, "source": ["person", "model"]}
