"""Where samples come from."""

from typing import Annotated

from pydantic import Field

from mixres_device.sources.recordings import Recordings
from mixres_device.sources.synthetic import Synthetic

AnySource = Annotated[Recordings | Synthetic, Field(discriminator="type")]
