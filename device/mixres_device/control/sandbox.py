"""Trying a model in a process of its own, where a crash, a hang or a hunger for memory cannot harm the agent."""

import os
import signal
import subprocess
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path

import numpy as np
from pydantic import BaseModel, ValidationError

from mixres_shared.errors import MixresError
from mixres_shared.model import Model
from mixres_shared.stream import Origin, Stream, Window
from mixres_shared.wire.release import Manifest, made_up_input

LONGEST_SECONDS = 120
_TIMINGS = 7
_TIMING_SECONDS = 2.0
_TURNS = threading.Semaphore(2)
"""Emulated devices share one machine."""


class _Question(BaseModel):
    path: Path
    manifest: Manifest
    stream: Stream
    seconds: int


class _Verdict(BaseModel):
    latencies_ms: dict[str, float] = {}
    problem: str | None = None


class Interrupted(Exception):
    """The trial was ended from outside, which says nothing about the model."""


def try_model(path: Path, manifest: Manifest, stream: Stream, stop: threading.Event) -> dict[str, float]:
    """Milliseconds for one window, front end included, at each validated resolution. Raises MixresError."""
    question: bytes | None
    question = (
        _Question(path=path, manifest=manifest, stream=stream, seconds=LONGEST_SECONDS).model_dump_json().encode()
    )
    while not _TURNS.acquire(timeout=0.2):
        if stop.is_set():
            raise Interrupted
    try:
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
        environment = os.environ | {"OPENBLAS_NUM_THREADS": "1"}
        with subprocess.Popen([sys.executable, "-P", "-m", __name__], env=environment, **pipes) as child:  # type: ignore[call-overload]
            while True:
                with suppress(subprocess.TimeoutExpired):
                    output, _ = child.communicate(question, timeout=0.2)
                    break
                question = None
                if stop.is_set():
                    child.terminate()
    finally:
        _TURNS.release()
    if -child.returncode in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP) or stop.is_set():
        raise Interrupted
    try:
        verdict = _Verdict.model_validate_json(output)
    except ValidationError:
        raise MixresError(_why_ended(child.returncode)) from None
    if verdict.problem:
        raise MixresError(verdict.problem)
    return verdict.latencies_ms


def _why_ended(status: int) -> str:
    if status == -signal.SIGALRM:
        return f"its trial did not end within {LONGEST_SECONDS} s"
    if status == -signal.SIGKILL:
        return "its trial was killed, probably for lack of memory"
    return f"its trial crashed ({signal.strsignal(-status) if status < 0 else f'status {status}'})"


def _examine(question: _Question) -> dict[str, float]:
    model, stream = Model(question.path.read_bytes()), question.stream
    if not model.stream.matches(stream):
        raise MixresError(f"the model reads {model.stream}, but the stream has {stream}")
    question.manifest.check_answers(model)
    window = Window(Origin(0, 0, 1), made_up_input((len(stream.channels), *stream.shape)).astype(np.float64))
    latencies = {}
    for resolution in model.resolutions:
        times: list[float] = []
        while len(times) < _TIMINGS and sum(times) < _TIMING_SECONDS:
            began = time.perf_counter()
            model.classify([window], resolution)
            times.append(time.perf_counter() - began)
        latencies[str(resolution)] = 1000 * min(times)  # the others were disturbed
    return latencies


def _main() -> None:
    with suppress(OSError):  # if memory runs out, the kernel takes this process first
        Path("/proc/self/oom_score_adj").write_text("1000")
    question = _Question.model_validate_json(sys.stdin.buffer.read())
    signal.alarm(question.seconds)  # its own, so that it ends even if the agent has been killed
    try:
        verdict = _Verdict(latencies_ms=_examine(question))
    except MixresError as error:
        verdict = _Verdict(problem=str(error))
    sys.stdout.buffer.write(verdict.model_dump_json().encode())


if __name__ == "__main__":
    _main()
