from contextlib import contextmanager

import pytest

import mixres_device
from making import write_config
from mixres_device.config import load_config
from mixres_device.status import read_status
from running import in_background


@pytest.fixture
def configure(tmp_path, broker):
    """Writes the config of a device that has one stream, `s`, and sends it to `fleet` at once."""

    def configure(source, device=(), **stream):
        keys = {"broker": broker, "batch_delay_seconds": 0.05} | dict(device)
        return write_config(tmp_path, {"s": {"source": source, "resolution": "full"} | stream}, **keys)

    return configure


@pytest.fixture
def agent():
    """Runs an agent in a thread. Gives a function that reads its status."""

    @contextmanager
    def agent(config):
        with in_background(lambda stop: mixres_device.run(config, stop=stop)) as running:

            def status():
                if running.done():
                    running.result()
                return read_status(load_config(config))

            yield status

    return agent
