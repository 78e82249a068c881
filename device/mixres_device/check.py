"""`device run --check`: trying a config and its sources, while storing and sending nothing."""

import os
import threading
from dataclasses import dataclass
from pathlib import Path

from mixres_device.ceiling import Ceiling
from mixres_device.config import DeviceConfig
from mixres_device.sources.source import Surroundings
from mixres_shared.errors import MixresError
from mixres_shared.mqtt import Broker, Connection
from mixres_shared.replay import WarningLog
from mixres_shared.windows import Windowing
from mixres_shared.wire.topics import Topic


@dataclass(frozen=True)
class CheckedStream:
    description: str | None
    """None for a watched folder that is empty."""
    resolution: str | None


def check_streams(config: DeviceConfig) -> dict[str, CheckedStream]:
    nearest = next(folder for folder in (config.state, *config.state.parents, Path()) if folder.exists())
    if not nearest.is_dir() or not os.access(nearest, os.W_OK):
        raise MixresError(f"The agent cannot write to {config.state}. Choose another `state` folder.")
    checked = {}
    for name in config.streams:
        try:
            checked[name] = _check_stream(config, name)
        except MixresError as error:
            raise MixresError(f"The stream '{name}': {config.in_own_words(str(error))}") from None
    return checked


def broker_problem(config: DeviceConfig) -> str | None:
    topic = Topic(config.fleet, "down", config.name, "+")
    with Connection(Broker.parse(config.broker), subscriptions=[str(topic)]) as connection:
        return None if connection.wait_until_ready(10) else connection.describe_problem()


def _check_stream(config: DeviceConfig, name: str) -> CheckedStream:
    settings, warnings = config.streams[name], WarningLog(config.in_own_words)
    surroundings = Surroundings(config.name, name, settings, threading.Event())
    stream = settings.source.stream(surroundings)
    for capture in settings.source.trial(surroundings):
        stream = stream or settings.stream_like(capture.recording, name)
        next(Windowing(stream, settings).windows(capture), None)
        warnings.log(capture.recording)
    if stream is None:
        return CheckedStream(None, None)
    return CheckedStream(str(stream), str(Ceiling(config, stream).choose()))
