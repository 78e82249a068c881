"""Lines of numbers from a serial port."""

import errno
import os
import re
import threading
import time
from collections.abc import Generator, Iterator
from typing import Literal

import serial
from pydantic import Field

from mixres_device.sources.lines import LineSource, whole_lines
from mixres_device.sources.source import ConfigPath, Surroundings
from mixres_shared.errors import MixresError

_POLL_SECONDS = 0.05
_ADVICE = {
    errno.ENOENT: "there is no such port. Is it plugged in? `ls /dev/serial/by-id` lists the ports",
    errno.EACCES: "this user may not open it. Add the user to the group dialout",
    errno.EAGAIN: "another program is using it",
}


class Serial(LineSource):
    type: Literal["serial"] = "serial"
    port: ConfigPath
    baud: int = Field(default=115_200, ge=50, le=20_000_000)

    @property
    def description(self) -> str:
        return str(self.port)

    def _read(self, surroundings: Surroundings, closed: threading.Event) -> Generator[bytes, None, None]:
        try:
            port = serial.Serial(os.fspath(self.port), self.baud, timeout=0, exclusive=True)
        except serial.SerialException as error:
            raise MixresError(_ADVICE.get(error.errno or 0, str(error))) from None

        def pieces() -> Iterator[bytes]:
            while not closed.is_set():
                # A port gives a few bytes at a time, and handling each few alone would keep a core busy.
                yield (piece := port.read(65_536))
                if len(piece) < 1024:
                    closed.wait(_POLL_SECONDS)
            raise MixresError("it was closed")  # so that half a line is not taken for a whole one

        with port:
            time.sleep(_POLL_SECONDS)
            may_be_cut = port.in_waiting > 0
            for lines in whole_lines(pieces()):
                # A sensor that was talking already may have been in the middle of a number.
                yield re.sub(rb"\A[-+.,;\d \t]*[\r\n]", b"", lines) if may_be_cut else lines
                may_be_cut = False
