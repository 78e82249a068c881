"""The Free Spoken Digit Dataset, by Zohar Jackson and contributors (CC BY-SA 4.0), fetched from its publisher."""

import hashlib
import http.client
import os
import re
import tarfile
import tempfile
import urllib.request
import zlib
from pathlib import Path

from mixres_shared.errors import MixresError

PATTERN = "{label}_{subject}_{take}.wav"
FULL = "subject=george"
TEST = "take=0,1,2,3,4"
CREDIT = "Free Spoken Digit Dataset, Zohar Jackson and contributors, CC BY-SA 4.0"

_COMMIT = "26eb9aaf76e81b692f806f9140c2d2777410d7a1"
URL = f"https://github.com/Jakobovski/free-spoken-digit-dataset/archive/{_COMMIT}.tar.gz"
DIGEST = "a2e8a660492f28d9eed6270b290d26cbc5c81d6077ce87d3c0ad5adf4d4ee696"
"""Of the recordings rather than the archive, whose bytes GitHub does not promise to keep the same."""

_RECORDING = re.compile(r"[^/]+/recordings/([0-9]_[a-z]+_[0-9]+\.wav)")
_MAX_UNPACKED_BYTES = 200 * 2**20


def cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "mixres" / "fsdd"


def recordings_digest(folder: Path) -> str:
    digest = hashlib.sha256()
    for path in sorted(folder.glob("*.wav")):
        digest.update(path.name.encode() + b"\0" + hashlib.sha256(path.read_bytes()).digest())
    return digest.hexdigest()


def fetch(folder: Path, url: str = URL, digest: str = DIGEST) -> Path:
    """Download the recordings into `folder`, unless it holds them already."""
    if recordings_digest(folder) == digest:
        return folder
    folder.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder.parent, prefix=".download-") as scratch:
        fresh = Path(scratch, "recordings")
        fresh.mkdir()
        try:
            _download(url, fresh)
        except (OSError, EOFError, http.client.HTTPException, tarfile.TarError, zlib.error) as error:
            raise MixresError(
                f"Cannot download the spoken digits from {url}: {getattr(error, 'reason', error)}. "
                "Check the network, or leave out --data for the synthetic wearable."
            ) from None
        if recordings_digest(fresh) != digest:
            raise MixresError(
                f"The recordings from {url} do not have the expected digest, and were not kept. Try again."
            )
        if folder.exists():
            folder.replace(Path(scratch, "stale"))
        fresh.replace(folder)
    return folder


def _download(url: str, folder: Path) -> None:
    unpacked = 0
    with urllib.request.urlopen(url, timeout=30) as response, tarfile.open(fileobj=response, mode="r|gz") as archive:
        for member in archive:
            unpacked += member.size + tarfile.BLOCKSIZE
            if unpacked > _MAX_UNPACKED_BYTES:
                raise OSError("the archive is far larger than the data set")
            name = _RECORDING.fullmatch(member.name)
            if name and member.isfile() and (file := archive.extractfile(member)):
                (folder / name[1]).write_bytes(file.read())
