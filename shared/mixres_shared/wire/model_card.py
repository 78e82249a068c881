"""The metadata of a model file: all that it takes to feed the model and to read its answer."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Self

from pydantic import TypeAdapter

from mixres_shared.errors import MixresError
from mixres_shared.signal.front_end import FrontEnd
from mixres_shared.signal.resolution import Resolution, parse_resolution
from mixres_shared.stream import Text

_FORMAT = 1
_TEXTS = TypeAdapter(tuple[Text, ...])


@dataclass(frozen=True)
class ModelCard:
    labels: tuple[str, ...]
    front_end: FrontEnd
    resolutions: tuple[Resolution, ...]
    """Those that the model was validated on, the finest first."""

    def to_metadata(self) -> dict[str, str]:
        spectrum = self.front_end.spectrum
        return {
            "format": str(_FORMAT),
            "labels": json.dumps(self.labels),
            "view": self.front_end.view,
            "stream": self.front_end.stream.model_dump_json(),
            "front_end": spectrum.model_dump_json() if spectrum else "{}",
            "resolutions": json.dumps([str(resolution) for resolution in self.resolutions]),
        }

    @classmethod
    def from_metadata(cls, metadata: Mapping[str, str]) -> Self:
        try:
            if (version := int(metadata["format"])) > _FORMAT:
                raise MixresError(f"the model has format {version}, and this mixres reads {_FORMAT}; upgrade it")
            front_end = {
                "stream": json.loads(metadata["stream"]),
                "spectrum": json.loads(metadata["front_end"]) or None,
            }
            finest, *others = map(parse_resolution, _TEXTS.validate_json(metadata["resolutions"]))
            return cls(_TEXTS.validate_json(metadata["labels"]), FrontEnd.model_validate(front_end), (finest, *others))
        except MixresError:
            raise
        except (KeyError, ValueError):
            raise MixresError("the model lacks the metadata that `trainer fit` writes") from None
