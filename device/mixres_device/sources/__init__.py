"""Where samples come from."""

from typing import Annotated

from pydantic import Field

from mixres_device.sources.folder import Folder
from mixres_device.sources.microphone import Microphone
from mixres_device.sources.pcm import Pcm
from mixres_device.sources.python import Python
from mixres_device.sources.recordings import Recordings
from mixres_device.sources.serial import Serial
from mixres_device.sources.stdin import Stdin
from mixres_device.sources.synthetic import Synthetic

AnySource = Annotated[
    Microphone | Serial | Stdin | Pcm | Folder | Python | Recordings | Synthetic, Field(discriminator="type")
]
