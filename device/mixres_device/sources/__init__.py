"""Sources are where samples come from. Each yields captures: files, or unbroken runs of a live signal.

Start with source.py, the interface that they share. files.py replays or watches files, and synthetic.py makes up a
signal. live.py reads, times and reopens a live source, for lines.py (serial and standard input), sound.py (microphone
and PCM) and python.py (the user's own code).
"""

from typing import Annotated

from pydantic import Field

from mixres_device.sources.files import Folder, Recordings
from mixres_device.sources.lines import Serial, Stdin
from mixres_device.sources.python import Python
from mixres_device.sources.sound import Microphone, Pcm
from mixres_device.sources.synthetic import Synthetic

AnySource = Annotated[
    Microphone | Serial | Stdin | Pcm | Folder | Python | Recordings | Synthetic, Field(discriminator="type")
]
"""Every kind of source, told apart by the config's `type` key."""
