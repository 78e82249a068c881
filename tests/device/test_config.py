import pytest

from making import write_config
from mixres_device.config import load_config
from mixres_shared.errors import MixresError

SYNTHETIC = {"source": {"type": "synthetic"}}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_paths_start_at_the_config_however_it_was_saved(tmp_path, encoding):
    path = write_config(tmp_path / "etc", {"a": {"source": {"type": "recordings", "path": "café"}}})
    path.write_text(path.read_text(), encoding, newline="\r\n")
    config = load_config(path)
    assert (config.state, config.streams["a"].source.path) == (tmp_path / "etc/state", tmp_path / "etc/café")


@pytest.mark.parametrize(
    ("stream", "keys", "message"),
    [
        (SYNTHETIC, {"brokr": "x"}, "unknown key 'brokr'. Did you mean 'broker'"),
        (SYNTHETIC | {"window": 2}, {}, "Did you mean 'window_seconds'"),
        ({"source": {"type": "synthetic", "colour": 1}}, {}, "The keys there are type, seconds"),
        ({"source": {"type": "radio"}}, {}, "'radio'.*'synthetic'"),
        (SYNTHETIC | {"resolution": "mp3"}, {}, "streams.a.resolution: Unknown resolution 'mp3'. Write it like full"),
        (SYNTHETIC, {"name": "a/#"}, "name: 'a/#' is not a valid name"),
        (SYNTHETIC, {"broker": "http://host"}, "mqtt://HOST:PORT"),
        (SYNTHETIC, {"release_key": "abc"}, "not a release key"),
    ],
)
def test_a_mistake_is_named_with_its_fix(tmp_path, stream, keys, message):
    with pytest.raises(MixresError, match=message):
        load_config(write_config(tmp_path, {"a": stream}, **keys))


def test_a_missing_or_broken_file_is_named(tmp_path):
    with pytest.raises(MixresError, match="There is no"):
        load_config(tmp_path / "device.toml")
    (tmp_path / "device.toml").write_text("name = pi\n")
    with pytest.raises(MixresError, match=r"not valid TOML.*line 1"):
        load_config(tmp_path / "device.toml")
