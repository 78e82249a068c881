"""`device run --check`: trying a config and its sources, while storing and sending nothing."""

import os
import shutil
import threading
import time
from dataclasses import dataclass
from pathlib import Path

from mixres_device.config import DeviceConfig
from mixres_device.control.ceiling import Ceiling
from mixres_device.sources.source import SourceContext
from mixres_shared.errors import MixresError
from mixres_shared.stream import Stream
from mixres_shared.windowing.capture import Capture, WarningLog, Windower
from mixres_shared.windowing.settings import StreamSettings

_LONGEST_AWAITED_SECONDS = 30


@dataclass(frozen=True)
class CheckedStream:
    description: str | None
    """None for a watched folder that is empty."""
    resolution: str | None


def check_streams(config: DeviceConfig) -> dict[str, CheckedStream]:
    nearest = next(folder for folder in (config.state, *config.state.parents, Path()) if folder.exists())
    if not nearest.is_dir() or not os.access(nearest, os.W_OK):
        raise MixresError(f"The agent cannot write to {config.state}. Choose another `state` folder.")
    if config.hook and not shutil.which(config.folder.absolute() / name if "/" in (name := config.hook[0]) else name):
        raise MixresError(f"The hook {config.hook[0]!r} is no program that can be run. Correct it, or chmod +x it.")
    checked = {}
    for name in config.streams:
        try:
            checked[name] = _check_stream(config, name)
        except MixresError as error:
            raise MixresError(f"The stream '{name}': {config.in_own_words(str(error))}") from None
    return checked


def broker_problem(config: DeviceConfig) -> str | None:
    with config.connection() as connection:
        return None if connection.wait_until_ready(10) else connection.describe_problem()


def windowless_seconds(stream: Stream, settings: StreamSettings) -> float:
    """How long a live source may give samples and no window before something is plainly wrong."""
    return 10 + 3 * stream.window_seconds + 2 * (settings.hop_seconds or 0)


def no_windows(capture: Capture) -> MixresError:
    return MixresError(
        f"{capture.recording.path}: samples come, but no window is whole. "
        "Their values may be missing, or their times may not fit the rate."
    )


def _check_stream(config: DeviceConfig, name: str) -> CheckedStream:
    settings, warnings = config.streams[name], WarningLog(config.in_own_words)
    context = SourceContext(config.name, name, settings, threading.Event())
    stream = settings.source.stream(context)
    for capture in settings.source.trial(context):
        stream = stream or settings.stream_like(capture.recording, name)
        Ceiling(config, stream).choose()
        deadline = time.monotonic() + windowless_seconds(stream, settings)
        has_worked = False
        for group in Windower(stream, settings).windows(capture):
            if has_worked := bool(group) or stream.window_seconds > _LONGEST_AWAITED_SECONDS:
                break
            if capture.is_live and time.monotonic() > deadline:
                raise no_windows(capture)
        warnings.log(capture.recording)
        if capture.is_live and has_worked:
            break
    if stream is None:
        return CheckedStream(None, None)
    return CheckedStream(str(stream), str(Ceiling(config, stream).choose()))
