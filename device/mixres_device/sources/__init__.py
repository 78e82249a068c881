"""Where samples come from."""

from typing import Annotated

from pydantic import Field

from mixres_device.sources.files import Recordings
from mixres_device.sources.folder import Folder
from mixres_device.sources.lines import Serial, Stdin
from mixres_device.sources.python import Python
from mixres_device.sources.sound import Microphone, Pcm
from mixres_device.sources.synthetic import Synthetic

AnySource = Annotated[
    Microphone | Serial | Stdin | Pcm | Folder | Python | Recordings | Synthetic, Field(discriminator="type")
]
