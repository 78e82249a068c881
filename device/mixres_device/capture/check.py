"""`device run --check` tries a config, its sources and its broker, while storing and sending nothing."""

import os
import shutil
import threading
import time
from pathlib import Path

from mixres_device.config import DeviceConfig
from mixres_device.control.ceiling import Ceiling
from mixres_device.sources.source import SourceContext
from mixres_shared.errors import MixresError
from mixres_shared.stream import Stream
from mixres_shared.windowing.settings import StreamSettings
from mixres_shared.windowing.windower import Capture, WarningLog, Windower

_LONGEST_AWAITED_SECONDS = 30
"""A check waits for a live source's first whole window only if windows are no longer than this."""


def check_streams(config: DeviceConfig) -> dict[str, dict[str, str | None]]:
    """Try the state folder, the hook and every source. Raises MixresError at the first that does not work.

    Returns each stream's `description` and `resolution`, which are None for a watched folder that is still empty.
    """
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
    """Connect to the config's broker, and return why that failed, or None if it worked."""
    with config.connection() as connection:
        return None if connection.wait_until_ready(10) else connection.describe_problem()


def windowless_seconds(stream: Stream, settings: StreamSettings) -> float:
    """Return how long a live source may give samples but no window before something is plainly wrong."""
    return 10 + 3 * stream.window_seconds + 2 * (settings.hop_seconds or 0)


def no_windows(capture: Capture) -> MixresError:
    """Return the error for a live source that has passed `windowless_seconds`."""
    return MixresError(
        f"{capture.recording.path}: samples come, but no window is whole. "
        "Their values may be missing, or their times may not fit the rate."
    )


def _check_stream(config: DeviceConfig, name: str) -> dict[str, str | None]:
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
        return {"description": None, "resolution": None}
    return {"description": str(stream), "resolution": str(Ceiling(config, stream).choose())}
