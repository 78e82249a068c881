"""Small streams, batches, recordings, configs and models for tests."""

import json

import numpy as np
import onnx
import pyarrow as pa
from onnx import helper, numpy_helper

from mixres_shared import synthetic
from mixres_shared.signal.front_end import FrontEnd
from mixres_shared.signal.resolution import FULL, parse_resolution
from mixres_shared.stream import Origin, Stream, Window
from mixres_shared.wire.batch import BatchHeader, encode_batch
from mixres_shared.wire.model_card import ModelCard
from mixres_shared.wire.rows import summary_rows

EPOCH = "0123456789abcdef"


def sensor(length=128, channels=synthetic.CHANNELS, rate_hz=50.0):
    return Stream(name="sensor", kind="sensor", channels=channels, rate_hz=rate_hz, shape=(length,))


def audio(length=8000, rate_hz=8000.0):
    return Stream(name="audio", kind="audio", channels=("ch0",), rate_hz=rate_hz, shape=(length,))


def image(height=32, width=32):
    return Stream(name="image", kind="image", channels=("red", "green", "blue"), shape=(height, width))


SENSOR = sensor()


def summarise(samples, resolution, stream):
    return parse_resolution(resolution).summarise([Window(Origin(0, 0, 1), samples)], stream)[0]


def summaries(count, *, recording=1, first=0, resolution="wavelet:db2/2", stream=SENSOR, at=None, **origin):
    """Of noise that depends on the recording and the window alone. The recording starts `at` seconds since 1970."""
    size = stream.shape[0]
    windows = [
        Window(
            Origin(recording, index * size, size, at and round((at + index * stream.window_seconds) * 1e6), **origin),
            np.random.default_rng([recording, index]).normal(size=(len(stream.channels), size)).round(3),
        )
        for index in range(first, first + count)
    ]
    return parse_resolution(resolution).summarise(windows, stream)


def batch(number=0, *, epoch=EPOCH, count=3, stream=SENSOR, change=lambda rows: rows, **options):
    """By default, each number has windows of its own."""
    rows = pa.table(summary_rows(summaries(count, **{"first": number * count, "stream": stream} | options)))
    return encode_batch(BatchHeader(table="summaries", epoch=epoch, number=number, stream=stream), change(rows))


def write_csv(path, samples, names=synthetic.CHANNELS):
    path.parent.mkdir(parents=True, exist_ok=True)
    np.savetxt(path, np.transpose(samples), "%.4f", ",", header=",".join(names), comments="")
    return path


WEARERS_PATTERN = "{subject}/{label}_{bout}.csv"


def write_wearers(folder, wearers=4, bouts=5):
    """Each bout holds 12 windows at 50 Hz."""
    for wearer in range(1, wearers + 1):
        for number in range(bouts):
            activity, samples = synthetic.bout(str(wearer), number)
            write_csv(folder / str(wearer) / f"{activity}_{number}.csv", samples)
    return folder


def write_config(folder, streams, **keys):
    def toml(value):
        if isinstance(value, dict):
            return "{" + ", ".join(f"{json.dumps(key)} = {toml(each)}" for key, each in value.items()) + "}"
        return json.dumps(value, default=str)

    folder.mkdir(parents=True, exist_ok=True)
    path = folder / "device.toml"
    path.write_text(
        "".join(f"{key} = {toml(v)}\n" for key, v in ({"name": "pi"} | keys | {"streams": streams}).items())
    )
    return path


def mean_model(stream=SENSOR, labels=("low", "high")):
    """An ONNX model that gives its second label if the first channel's mean is positive."""
    weights = np.zeros((len(stream.channels), 2), np.float32)
    weights[0] = (-1, 1)
    graph = helper.make_graph(
        [
            helper.make_node("ReduceMean", ["window"], ["mean"], axes=[2], keepdims=0),
            helper.make_node("MatMul", ["mean", "weights"], ["logits"]),
        ],
        "mean",
        [helper.make_tensor_value_info("window", onnx.TensorProto.FLOAT, ["batch", len(stream.channels), "samples"])],
        [helper.make_tensor_value_info("logits", onnx.TensorProto.FLOAT, ["batch", 2])],
        [numpy_helper.from_array(weights, "weights")],
    )
    model = helper.make_model(graph, ir_version=8, opset_imports=[helper.make_opsetid("", 17)])
    helper.set_model_props(model, ModelCard(labels, FrontEnd.of(stream, "waveform"), (FULL,)).to_metadata())
    return model.SerializeToString()


def stored_values(fleet, stream=None):
    """Each window's decoded values, in the dataset's order."""
    return [values for _, values in sorted(fleet.dataset(stream).values(), key=lambda pair: pair[0])]
