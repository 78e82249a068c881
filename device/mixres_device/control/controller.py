"""Taking signed documents in, and saying which were refused."""

import logging
from contextlib import suppress

from mixres_device.config import DeviceConfig
from mixres_device.control.policies import Policies
from mixres_device.control.releases import Releases
from mixres_device.control.requests import Requests
from mixres_device.state import verify_for
from mixres_device.spool.spool import Spool
from mixres_shared.errors import MixresError
from mixres_shared.stream import Stream
from mixres_shared.wire.control import Refusal, fingerprint
from mixres_shared.wire.signed import Document, Envelope, Kind

_log = logging.getLogger(__name__)


class Controller:
    def __init__(self, config: DeviceConfig, spool: Spool) -> None:
        self._config = config
        self.releases = Releases(config)
        self.policies = Policies(config, spool)
        self.requests = Requests(config, spool)
        self._refused: dict[tuple[Kind, str | None], Refusal] = {}
        """The last of each kind, and for releases, of each stream."""

    def add_stream(self, stream: Stream) -> None:
        self.policies.add_stream(stream)
        self.releases.add_stream(stream)

    def refusals(self) -> list[Refusal]:
        return [*self.releases.refusals(), *self._refused.values()]

    def offer(self, kind: Kind, payload: bytes) -> None:
        """Whatever is wrong with it, the device goes on as it was."""
        claim = _claim(payload)
        key = (kind, claim.stream if claim and kind == "release" and claim.stream in self._config.streams else None)
        try:
            document, content = verify_for(self._config, kind, payload)
            if kind == "release":
                self.releases.take(document, content, payload)
            elif kind == "policy":
                self.policies.take(document, content, payload)
            else:
                self.requests.take(document, content)
        except (MixresError, OSError) as error:
            reason = str(error)[:500].encode(errors="replace").decode()
            refusal = Refusal(
                kind=kind, number=claim.number if claim else 0, payload=fingerprint(payload), reason=reason
            )
            if refusal != self._refused.get(key):
                _log.warning("%s refused %s %s: %s", self._config.name, kind, refusal.number or "?", reason)
            self._refused = self._refused | {key: refusal}
        else:
            self._refused = {
                other: each
                for other, each in self._refused.items()
                if other not in (key, (kind, None)) or each.number > document.number
            }


def _claim(payload: bytes) -> Document | None:
    """What a payload says that it is, before any check."""
    with suppress(MixresError):
        return Document.decode(Envelope.from_header(payload.rpartition(b"\n")[2]).document)
    return None
