import onnx
import pytest

from making import mean_model
from mixres_shared.errors import MixresError
from mixres_shared.model import Model


@pytest.mark.parametrize("damage", [lambda model: model[:-3], lambda _: b"\xff" * 20], ids=["cut short", "junk"])
def test_bytes_that_are_no_model_are_refused(damage):
    with pytest.raises(MixresError, match="no ONNX file"):
        Model(damage(mean_model()))


def test_a_tensor_in_another_file_is_refused_even_if_nothing_uses_it():
    model = onnx.load_from_string(mean_model())
    model.graph.sparse_initializer.add().values.external_data.add(key="location", value="weights.bin")
    with pytest.raises(MixresError, match="outside files"):
        Model(model.SerializeToString())
