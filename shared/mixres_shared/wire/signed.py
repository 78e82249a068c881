"""The envelope in which the fleet's key vouches for what a device is told to run."""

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


class Document(BaseModel):
    """What is signed. A key that a device does not know might limit it, so unknown keys are refused."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    kind: Literal["release"]
    fleet: Name
    stream: Name
    number: int = Field(ge=1)
    devices: tuple[Name, ...] | None = None
    """None stands for every device, those enrolled later too."""
    content_sha256: str

    def is_for(self, device: str) -> bool:
        return self.devices is None or device in self.devices


class Envelope(Message):
    """The header of a signed payload, whose body is the content."""

    document: str
    signature: str


def sign(document: Document, content: bytes, key: Ed25519PrivateKey) -> bytes:
    text = document.model_dump_json()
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
    try:
        document = Document.model_validate_json(envelope.document)
    except ValidationError as error:
        raise Invalid(f"this mixres cannot read its document: {explain(error)}") from None
    if hashlib.sha256(content).hexdigest() != document.content_sha256:
        raise Invalid("its content is not what was signed")
    return document, content
