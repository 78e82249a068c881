"""What the three commands have in common: how they start, stop, fail and print."""

import importlib
import io
import json
import logging
import os
import signal
import sys
import threading
import time
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any, NoReturn

import typer
from pydantic import ValidationError

from mixres_shared.errors import MixresError, explain

if TYPE_CHECKING:  # rich is imported when it is needed, as an agent that prints nothing for a month is 3 MB smaller
    from rich.console import Console

PARENT_VARIABLE = "MIXRES_PARENT_PID"
"""A command that finds this in its environment stops when that process, its parent, is gone."""

_INGEST_EXTRA = ("amqtt", "deltalake", "jinja2", "openpyxl", "prometheus_client")
_EXTRAS = {"ingest": _INGEST_EXTRA, "trainer": (*_INGEST_EXTRA, "joblib", "onnx", "onnxscript", "scipy", "torch")}


def new_app(description: str) -> typer.Typer:
    return typer.Typer(
        help=description,
        no_args_is_help=True,
        add_completion=False,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
    )


def run(command: str) -> None:
    """Run `device`, `ingest` or `trainer`, turning whatever the user can mend into one line."""
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # windows are small, and idle BLAS threads spin
    os.environ.setdefault("ARROW_DEFAULT_MEMORY_POOL", "system")  # Arrow's own holds on to a quarter more
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a label may be in any script, and a terminal may not
    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter(f"{command}: %(message)s"))
    for package in ("mixres_device", "mixres_ingest", "mixres_shared", "mixres_trainer"):
        logger = logging.getLogger(package)
        logger.setLevel(logging.INFO)
        logger.addHandler(handler)
        logger.propagate = False
    if parent := os.environ.pop(PARENT_VARIABLE, None):
        follow_parent(int(parent))
    try:
        importlib.import_module(f"mixres_{command}.cli").app(prog_name=command)
    except ModuleNotFoundError as error:
        if (error.name or "").partition(".")[0] not in _EXTRAS.get(command, ()):
            raise
        _fail(f"`{command}` needs {error.name}. In the mixres checkout, run: pip install '.[{command}]'")
    except ValidationError as error:
        _fail(f"{explain(error)}.")
    except MixresError as error:
        _fail(str(error))
    except OSError as error:
        _fail(f"{error.filename}: {error.strerror}." if error.filename else f"{error}.")
    except KeyboardInterrupt:
        sys.exit(130)


def stop_on_signals() -> threading.Event:
    """An event that Ctrl-C and SIGTERM set, so that a service can finish what it holds."""
    stop = threading.Event()
    for number in (signal.SIGINT, signal.SIGTERM):
        # Setting it from another thread avoids a deadlock with a wait that the signal interrupted.
        signal.signal(number, lambda *_: threading.Thread(target=stop.set).start())
    return stop


def follow_parent(parent: int) -> None:
    """End this process once that one is gone, however it went."""

    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(0.5)
        os.kill(os.getpid(), signal.SIGTERM)

    threading.Thread(target=watch, daemon=True).start()


def console(*, stderr: bool = False) -> "Console":
    """A console on which users' text stays text."""
    from rich.console import Console

    plain = Console(stderr=stderr, markup=False, emoji=False, highlight=False)
    if not plain.is_terminal:
        plain.width = 160
    return plain


def printable(text: str) -> str:
    """The text with control characters spelled out, so that it cannot steer a terminal."""
    return "".join(letter if letter.isprintable() else repr(letter)[1:-1] for letter in text)


def print_json(document: Any) -> None:
    print(json.dumps(document, allow_nan=False), flush=True)


def print_table(headings: Sequence[str], rows: Iterable[Sequence[object]], *, title: str | None = None) -> None:
    from rich import box
    from rich.table import Table

    rows = list(rows)
    table = Table(box=box.SIMPLE_HEAD, show_header=any(headings), show_edge=False, pad_edge=False)
    for column, heading in enumerate(headings):
        is_numeric = any(isinstance(row[column], int) for row in rows)
        table.add_column(heading, justify="right" if is_numeric else "left", overflow="fold")
    for row in rows:
        table.add_row(*(f"{cell:,}" if isinstance(cell, int) else printable(str(cell)) for cell in row))
    if title:
        print(printable(title))
    console().print(table)
    print()


def _fail(message: str) -> NoReturn:
    print("Error:", "\n".join(map(printable, message.split("\n"))), file=sys.stderr)
    sys.exit(1)
