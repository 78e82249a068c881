"""Running mixres commands as child processes, none of which outlives this one."""

import json
import os
import shlex
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor, as_completed
from typing import Any, Self

from mixres_shared.command_line import PARENT_VARIABLE
from mixres_shared.errors import MixresError
from mixres_shared.terminal import printable

_GRACE_SECONDS = 8.0


class CommandFailed(Exception):
    """A child has failed, and has said why on standard error."""


class Processes:
    def __init__(self) -> None:
        self._children: list[subprocess.Popen[bytes]] = []

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        try:
            for child in reversed(self._children):  # devices first, so that they need not wait for ingest
                self.stop(child)
        finally:
            for child in self._children:
                child.kill()
                child.wait()

    def start(
        self, command: str, *arguments: object, environment: dict[str, str] | None = None
    ) -> subprocess.Popen[bytes]:
        words = [*map(str, arguments), "--json"]
        print(printable(f"  $ {command} {shlex.join(words[:-1])}"), file=sys.stderr, flush=True)
        child = subprocess.Popen(
            # -P keeps a user's own modules in the current folder from standing in for installed ones.
            [sys.executable, "-P", "-m", f"mixres_{command}", *words],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            env=os.environ | {PARENT_VARIABLE: str(os.getpid())} | (environment or {}),
            process_group=0,  # Ctrl-C reaches the demo alone, which then stops its children in order
        )
        self._children.append(child)
        return child

    def run(self, command: str, *arguments: object) -> Any:
        return self.result(self.start(command, *arguments))

    def first_line(self, child: subprocess.Popen[bytes]) -> Any:
        """The JSON that a service prints once it is ready."""
        assert child.stdout is not None
        line = child.stdout.readline()
        return json.loads(line) if line else self.result(child)

    def result(self, child: subprocess.Popen[bytes]) -> Any:
        output, _ = child.communicate()
        if child.returncode < 0:
            raise MixresError(f"A command of the demo was killed by signal {-child.returncode}. Is memory short?")
        if child.returncode or not output:
            raise CommandFailed
        return json.loads(output)

    def results(self, *children: subprocess.Popen[bytes]) -> list[Any]:
        """Of children that run side by side. The first to fail ends the wait."""
        pool = ThreadPoolExecutor(len(children))
        futures = [pool.submit(self.result, child) for child in children]
        pool.shutdown(wait=False)
        for future in as_completed(futures):
            future.result()
        return [future.result() for future in futures]

    def stop(self, child: subprocess.Popen[bytes]) -> None:
        child.terminate()
        deadline = time.monotonic() + _GRACE_SECONDS
        while child.poll() is None and time.monotonic() < deadline:
            time.sleep(0.02)
