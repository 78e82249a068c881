"""Guarding the agent against a bad model: a trial in a process of its own, and a record of crashes.

A model that has passed its trial runs within the agent, as a second process would take 70 MB more.
"""

import faulthandler
import os
import re
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import numpy as np
from pydantic import BaseModel, ValidationError

from mixres_shared.errors import MixresError
from mixres_shared.model import Model
from mixres_shared.stream import Origin, Stream, Window
from mixres_shared.wire.documents import Manifest, made_up_input

_FILE = "crash.txt"
_NAME_BYTES = 100
_IN_MODEL = re.compile(r'Current thread .*\n(?: .*\n)*? +File ".*mixres_shared/model\.py"')
LONGEST_SECONDS = 120
_TIMINGS = 7
_TIMING_SECONDS = 2.0
_TURNS = threading.Semaphore(2)
"""Emulated devices share one machine."""


class Crashes:
    """The file holds the release that is at work, and after a fatal signal, Python's account of each thread."""

    def __init__(self, state: Path) -> None:
        self._path = state / _FILE
        self._lock = threading.Lock()
        self._named: tuple[str, int] | None = None
        self.blamed: tuple[str, int] | None = None
        """The stream and the release in which the last run crashed."""
        with suppress(OSError, ValueError):
            text = self._path.read_text(errors="replace")
            if _IN_MODEL.search(text):
                stream, number = text[:_NAME_BYTES].split()
                self.blamed = stream, int(number)

    @contextmanager
    def watching(self) -> Iterator[None]:
        """A process has one handler, so this is for an agent that has the process to itself."""
        with ExitStack() as stack:
            with suppress(OSError):
                file = stack.enter_context(self._path.open("wb", buffering=0))
                file.write(b" " * _NAME_BYTES + b"\n")
                self._named = None
                faulthandler.enable(file)
                stack.callback(faulthandler.disable)
            yield

    @contextmanager
    def blaming(self, stream: str, number: int) -> Iterator[None]:
        """One model at a time, so that the name is that of the one that crashes."""
        with self._lock:
            if self._named != (stream, number):
                self._named = (stream, number)
                with suppress(OSError), self._path.open("r+b", buffering=0) as file:
                    file.write(f"{stream} {number}".encode().ljust(_NAME_BYTES))
            yield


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
