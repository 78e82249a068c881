"""The envelope in which the fleet's key vouches for what a device is told to run and to send."""

import base64
import hashlib
from pathlib import Path
from typing import Annotated, Literal, Self

from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey, Ed25519PublicKey
from pydantic import AfterValidator, BaseModel, ConfigDict, Field, ValidationError

from mixres_shared.errors import MixresError, explain
from mixres_shared.names import Name
from mixres_shared.wire.message import Invalid, Message

Kind = Literal["release", "policy", "request"]

_CONTEXT = b"mixres signed document 1\n"


def _check_key(text: str) -> str:
    try:
        Ed25519PublicKey.from_public_bytes(base64.b64decode(text, validate=True))
    except ValueError:
        raise MixresError("not a release key; copy `release_key` from the fleet's fleet.json") from None
    return text


PublicKey = Annotated[str, AfterValidator(_check_key)]
DEFAULT_FLEET_NAME = "default"


class FleetIdentity(BaseModel):
    """The public half of a fleet, kept in its folder as fleet.json: all that a device must know of it."""

    format: Literal[1] = 1
    name: Name
    release_key: PublicKey

    @classmethod
    def read(cls, fleet_folder: Path) -> Self | None:
        path = fleet_folder / "fleet.json"
        try:
            return cls.model_validate_json(path.read_bytes())
        except FileNotFoundError:
            return None
        except ValidationError as error:
            raise MixresError(f"{path} is damaged, or from a newer mixres: {explain(error)}.") from None


class Content(BaseModel):
    """What is signed. A key that a device does not know might limit it, so unknown keys are refused."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    def encode(self) -> bytes:
        return self.model_dump_json(exclude_defaults=True).encode()

    @classmethod
    def decode(cls, content: bytes | str) -> Self:
        try:
            return cls.model_validate_json(content)
        except ValidationError as error:
            raise Invalid(f"this mixres cannot read it: {explain(error).rstrip('.')}") from None


class Targets(Content):
    devices: tuple[Name, ...] | None = None
    """None stands for every device, those enrolled later too."""
    below: float | None = None
    """Of those, only the ones whose `rank` is lower."""
    salt: str = ""

    @property
    def is_everyone(self) -> bool:
        return self.devices is None and self.below is None

    def rank(self, device: str) -> float:
        """Between 0 and 1, as if by chance."""
        return int.from_bytes(hashlib.sha256(f"{self.salt}/{device}".encode()).digest()[:6]) / 2**48

    def includes(self, device: str) -> bool:
        is_named = self.devices is None or device in self.devices
        return is_named and (self.below is None or self.rank(device) < self.below)


class Document(Content):
    kind: Kind
    fleet: Name
    stream: Name | None = None
    """None for a policy."""
    number: int = Field(ge=1, lt=2**63)
    """Each kind is numbered apart."""
    targets: Targets = Targets()
    content_sha256: str


class Envelope(Message):
    """The header of a signed payload, whose body is the content."""

    document: str
    signature: str = ""


def sign(document: Document, content: bytes, key: Ed25519PrivateKey) -> bytes:
    text = document.encode().decode()
    signature = base64.b64encode(key.sign(_CONTEXT + text.encode())).decode()
    return Envelope(document=text, signature=signature).encode(content)


def verify(payload: bytes, key: str) -> tuple[Document, bytes]:
    """The document and its content, if that public key signed both."""
    envelope, content = Envelope.decode_with_body(payload)
    try:
        public = Ed25519PublicKey.from_public_bytes(base64.b64decode(key))
        public.verify(base64.b64decode(envelope.signature), _CONTEXT + envelope.document.encode())
    except (InvalidSignature, ValueError):
        raise Invalid("the fleet's key did not sign it") from None
    document = Document.decode(envelope.document)
    if hashlib.sha256(content).hexdigest() != document.content_sha256:
        raise Invalid("its content is not what was signed")
    return document, content
