"""What a feed puts in the spool, read from the spool's files, over several runs on one state folder."""

import hashlib
import io
import json
import threading

import numpy as np
import pyarrow.parquet as pq
import pytest

from making import SENSOR, columns_of, mean_model, write_config, write_csv
from mixres_device import predict
from mixres_device.capture import file_memory
from mixres_device.capture import intervals as intervals_module
from mixres_device.capture.feed import Feed
from mixres_device.capture.intervals import outside_speech
from mixres_device.config import load_config
from mixres_device.control.controller import Controller
from mixres_device.inference import runner as runner_module
from mixres_device.inference.hooks import Hooks
from mixres_device.inference.runner import ModelRunner
from mixres_device.spool import spool as spool_module
from mixres_device.spool.spool import Spool
from mixres_ingest.fleet.ledger import Signer
from mixres_ingest.fleet.trust.keys import ensure_identity, signing_key
from mixres_shared.annotation import Annotation
from mixres_shared.errors import MixresError
from mixres_shared.model import Model
from mixres_shared.stream import Origin
from mixres_shared.tasks.tags import TagTask
from mixres_shared.wire.documents import Manifest
from mixres_shared.wire.signed import Targets
from running import in_background, wait_for

SAMPLES = np.random.default_rng(0).uniform(1, 2, (3, 640))
HOPPING = SENSOR.model_copy(update={"hop": 32})


@pytest.fixture
def replay(tmp_path):
    """Play the folder `data` once, and take from the spool its rows, each with its batch's header."""
    identity = ensure_identity(tmp_path)

    def replay(source=(), model=None, device=(), **stream):
        source = {"type": "recordings", "path": "data", "rate_hz": 50} | dict(source)
        streams = {"sensor": {"source": source} | stream}
        config = load_config(write_config(tmp_path, streams, release_key=identity.release_key, **dict(device)))
        spool, stop = Spool(config.state / "spool", max_bytes=10**7, batch_delay_seconds=300), threading.Event()
        control = Controller(config, spool)
        runner = ModelRunner(spool, control.releases, Hooks(config, None, spool.counters, stop), stop)
        feed = Feed("sensor", config, spool, control, runner, stop)
        if model:
            signer, manifest = Signer("default", signing_key(tmp_path, identity)), Manifest.of(model, Model(model))
            control.offer("release", signer.row("release", 1, "sensor", Targets(), manifest)["payload"])
            control.releases.add_piece(1, 0, model)
            with in_background(control.releases.run):
                wait_for(lambda: control.releases.running)
        with in_background(lambda over: runner.run(over.is_set)):
            feed.run()
        assert not feed.problems
        spool.tend(seal_all=True)
        rows = []
        for batch in spool.batches():
            header = json.loads(pq.read_metadata(io.BytesIO(payload := spool.payload(batch))).metadata[b"mixres"])
            rows += [header | row for row in columns_of(payload).to_pylist()]
            spool.remove(batch, "stored")
        spool.close()
        return rows

    return replay


def told(rows, *keys):
    return [tuple(row.get(key) for key in keys) for row in rows]


def test_a_file_that_grows_sends_only_its_new_windows_and_a_padded_one_again(tmp_path, replay):
    runs = []
    for length in (50, 50, 100, 128, 200, 400, 400):
        write_csv(tmp_path / "data/log.csv", SAMPLES[:, :length])
        runs.append(replay())
    sent = [told(rows, "start", "length") for rows in runs]
    assert sent == [[(0, 50)], [], [(0, 100)], [(0, 128)], [], [(128, 128), (256, 128)], []]
    assert len({row["recording"] for rows in runs for row in rows}) == 1


def test_intervals_go_once_and_a_correction_goes_in_a_higher_edition_without_the_signal(tmp_path, replay):
    labels = write_csv(tmp_path / "data/a.csv", SAMPLES[:, :256]).with_suffix(".txt")
    runs = []
    for text in ("0\t6\twalk", "0\t6\twalk", "0\t6\trun", "0\t6\twalk", "start,end,label", "start,end,label"):
        labels.write_text(text)
        runs.append(replay({"labels": "{stem}.txt"}))
    walk, run = ("annotations", 300, "walk"), ("annotations", 300, "run")
    assert [told(rows, "table", "length", "label") for rows in runs] == [
        [walk, ("summaries", 128, None), ("summaries", 128, None)], [], [run], [walk], [("annotations", 0, None)], []
    ]  # fmt: skip
    editions = [rows[0]["edition"] for rows in runs if rows]
    assert editions == sorted(set(editions))


def test_a_records_own_annotations_go_once(tmp_path, replay):
    (folder := tmp_path / "data").mkdir()
    (folder / "a.hea").write_text("a 1 50\na.dat 16\n")
    (folder / "a.dat").write_bytes((1000 * SAMPLES[0, :128]).astype("<i2").tobytes())
    (folder / "a.atr").write_bytes(np.array([1 << 10 | 20, 5 << 10 | 45, 0], "<u2").tobytes())
    assert told(replay(), "target", "start", "label") == [
        ("beat", 0, None),
        ("beat", 20, "N"),
        ("beat", 65, "V"),
        (None, 0, None),
    ]
    assert replay() == []


def test_the_intervals_of_many_files_share_a_batch(tmp_path, replay):
    for number in range(3):
        write_csv(tmp_path / f"data/{number}.csv", SAMPLES + number).with_suffix(".txt").write_text(f"1\t1\t7{number}")
    rows = [row for row in replay({"labels": "{stem}.txt", "target": "bpm"}) if row["table"] == "annotations"]
    assert told(rows, "number", "target", "start", "value") == [(0, "bpm", 50, value) for value in (70, 71, 72)]


@pytest.mark.parametrize("send_summaries", [True, False])
def test_predictions_are_annotations_and_a_label_travels_exactly_once(tmp_path, replay, send_summaries):
    write_csv(tmp_path / "data/walk.csv", SAMPLES[:, :128])
    source = {"pattern": "{label}.csv"}
    rows = replay(source, mean_model(HOPPING), send_summaries=send_summaries)
    rows = [row for row in rows if row.get("target") != "(file)"]
    label = ("summaries" if send_summaries else "annotations", None)
    assert told(rows, "table", "source", "label", "release") == [
        (*label, "walk", None),
        ("annotations", None, "high", 1),  # a release implies the source
    ]
    assert (rows[1]["resolution"], 0.5 < rows[1]["confidence"] <= 1) == ("full", True)


@pytest.mark.parametrize("private", [False, True])
def test_a_models_rule_reaches_across_jobs_and_a_file_is_named_once(tmp_path, replay, monkeypatch, private):
    monkeypatch.setattr(runner_module, "_GROUP_VALUES", 1)
    write_csv(tmp_path / "data/wood/a.csv", SAMPLES[:, :512] * 0.01 + np.repeat([3, -0.5, -3, -0.5], 128))
    task = TagTask(target="call", labels=("quiet", "owl"), thresholds=(0.99, 0.5), hold=0.5)
    rows = replay(model=mean_model(task=task), send_summaries=False, device={"private": private})
    assert told(rows, "target", "label", "tags") == [
        *[("(file)", "wood/a.csv", None)] * (not private),
        *(("call", None, tags) for tags in (["owl"], ["owl"], [], [])),
    ]


def test_a_fully_annotated_file_sends_its_mark_and_keeps_one_spans_tags_in_one_batch(tmp_path, replay, monkeypatch):
    monkeypatch.setattr(spool_module, "_MAX_JOURNAL_BYTES", 1)
    monkeypatch.setattr(intervals_module, "_GROUP_ROWS", 2)
    write_csv(tmp_path / "data/a.csv", SAMPLES).with_suffix(".txt").write_text("1,2,owl\n1,2,wren\n3,4,jay")
    rows = [row for row in replay({"labels": "{stem}.txt", "task": "tags"}) if row["table"] == "annotations"]
    assert told(rows, "number", "tags") == [(0, []), (0, ["owl"]), (0, ["wren"]), (1, ["jay"])]


def test_a_stream_states_its_hop_and_keeps_its_progress_under_the_key_that_format_1_used(tmp_path, replay):
    write_csv(tmp_path / "data/a.csv", SAMPLES[:, :256], ("x", "y", "z"))
    rows = replay(hop_seconds=1.28)
    assert [(row["start"], row["stream"]["hop"]) for row in rows] == [(0, 64), (64, 64), (128, 64)]
    before = '{"name":"sensor","kind":"sensor","channels":["x","y","z"],"units":[],"rate_hz":50.0,"shape":[128]} 1.28'
    key = hashlib.sha256(before.encode()).hexdigest()[:12]
    assert key.encode() in (tmp_path / "state/spool/progress.sqlite").read_bytes()


@pytest.mark.parametrize(("stream", "version", "starts"), [(SENSOR, "1", [0]), (HOPPING, "2", [0, 0.64, 1.28])])
def test_a_model_keeps_its_hop(tmp_path, stream, version, starts):
    (tmp_path / "model.onnx").write_bytes(model := mean_model(stream))
    assert Model(model).card.to_metadata()["format"] == version
    found = predict(tmp_path / "model.onnx", write_csv(tmp_path / "a.csv", SAMPLES[:, :200]), rate_hz=50)
    assert [each.start_seconds for each in found] == starts


def test_a_private_device_keeps_what_intervals_say_of_speech_to_itself():
    spans = {"street": (0, 640), "seven": (250, 140), "door": (10, 5), "click": (128, 0), "lips": (256, 0)}
    annotations = [Annotation(Origin(1, *span), label) for label, span in spans.items()]
    kept = outside_speech(annotations, [Origin(1, start, 128) for start in (0, 128, 384, 512)], SENSOR)
    assert [(each.value, each.origin.start, each.origin.length) for each in kept] == [
        ("street", 0, 256), ("street", 384, 256), ("door", 10, 5), ("click", 128, 0)
    ]  # fmt: skip
    marked = [Annotation(Origin(1, 0, 0), ()), *annotations]
    assert outside_speech(marked, [Origin(1, 0, 256), Origin(1, 384, 256)], SENSOR) == kept
    assert outside_speech(marked, [Origin(1, 0, 640)], SENSOR) == marked


def test_the_memory_of_files_is_bounded_and_starts_afresh_when_damaged(tmp_path, monkeypatch):
    monkeypatch.setattr(file_memory, "MAX_ENTRIES", 2)
    (tmp_path / "memory").write_bytes(b"damaged" * 100)
    memory = file_memory.FileMemory(tmp_path / "memory")
    assert memory.recall("a") is None
    for name in "abc":
        memory.remember(name, [name])
    assert [memory.recall(name) for name in "abc"] == [None, ["b"], ["c"]]


def noise_with_bursts(bursts, count=120):
    """Windows of 128 samples. Some have a tone of 20 Hz, and all have a loud, slow sway that changes."""
    chance, time = np.random.default_rng(0), np.arange(128 * count) / 50
    samples = chance.normal(0, 0.01, (3, 128 * count)) + np.sin(time) * (1 + time / 100)
    samples[1] += np.isin(np.arange(128 * count) // 128, bursts) * 0.2 * np.sin(2 * np.pi * 20 * time)
    return samples


def places(rows, table, **values):
    own = (row for row in rows if row["table"] == table and all(row.get(key) == each for key, each in values.items()))
    return [row["start"] // 128 for row in own]


def test_a_level_trigger_sends_the_time_around_a_burst_and_marks_each_other_window_once(tmp_path, replay):
    write_csv(tmp_path / "data/a.csv", noise_with_bursts([50, 80, 81]))
    trigger = "level=10dB band=15-25Hz before=3s after=1s rest=0"
    rows, sent = replay(trigger=trigger), [*range(31), 48, 49, 50, 51, 78, 79, 80, 81, 82]
    assert places(rows, "summaries") == sent
    assert places(rows, "annotations", target="(trigger)", value=0) == sorted({*range(120)} - {*sent})
    assert replay(trigger=trigger) == []


@pytest.mark.parametrize("appends", range(1, 5))
def test_a_crash_leaves_no_window_of_a_file_unaccounted_for_nor_without_its_label(tmp_path, replay, appends):
    keys, source = {"trigger": "level=10dB band=15-25Hz rest=0"}, {"pattern": "{label}.csv"}
    write_csv(tmp_path / "data/walk.csv", noise_with_bursts([50], 64))
    allowed = [Spool.append] * appends
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Spool, "append", lambda *given: allowed.pop()(*given))
        with pytest.raises(IndexError):
            replay(source, **keys)
    rows = replay(source, **keys)
    sent, skipped = places(rows, "summaries"), places(rows, "annotations", value=0)
    assert sorted(sent + skipped) == list(range(64))
    assert places(rows, "annotations", label="walk") == skipped


def test_the_random_share_of_the_rest_says_how_many_windows_each_stands_for(tmp_path, replay):
    write_csv(tmp_path / "data/a.csv", noise_with_bursts([], 431))
    rows = replay(trigger="level=10dB band=15-25Hz rest=25%")
    sampled = places(rows, "annotations", value=4)
    assert places(rows, "summaries") == [*range(31), *sampled]
    assert (len(sampled) + len(places(rows, "annotations", value=0)), 70 < len(sampled) < 130) == (400, True)


@pytest.mark.parametrize(
    ("model", "label", "sent"),
    [(mean_model(), "high", range(4, 7)), (mean_model(), "hihg", range(12)), (None, "high", range(12))],
    ids=["known", "misspelt", "no model"],
)
def test_a_label_trigger_goes_by_sure_answers_and_passes_all_if_there_can_be_none(tmp_path, replay, model, label, sent):
    means = np.repeat([-2, -2, 0.1, -2, -2, 2, -2, -2, -2, -2, -2, -2], 128)
    write_csv(tmp_path / "data/a.csv", means + np.random.default_rng(0).normal(0, 0.01, (3, 12 * 128)))
    rows = replay(model=model, trigger=f"label={label} confidence=0.9 rest=0")
    assert places(rows, "summaries") == list(sent)
    assert places(rows, "annotations", resolution="full") == (list(range(12)) if model else [])


def test_a_trigger_that_does_not_suit_its_stream_is_refused(tmp_path, replay):
    write_csv(tmp_path / "data/a.csv", SAMPLES)
    with pytest.raises(MixresError, match="above the 25 Hz"):
        replay(trigger="level=6 band=100-200Hz")
