"""The quarantine, which keeps rejected batches. A device deletes a batch that is rejected, so this is the last copy."""

from collections import Counter

from pyarrow import fs

from mixres_ingest.store.storage import Storage

MAX_BYTES = 256 * 2**20
MAX_BATCHES = 1000
_FOLDER = "quarantine"


class Quarantine:
    """A folder of rejected batches, capped in count and in bytes. Each batch has a text file with its reason."""

    def __init__(self, storage: Storage) -> None:
        self._storage = storage

    def keep(self, device: str, digest: str, payload: bytes, reason: str) -> None:
        """Add a batch and its reason. If that passes a cap, the device that has the most here loses its oldest."""
        self._storage.write(f"{_FOLDER}/{device}.{digest}.txt", f"{reason}\n".encode(errors="replace"), durable=False)
        self._storage.write(f"{_FOLDER}/{device}.{digest}.parquet", payload)
        batches = sorted(self.batches(), key=lambda each: each.mtime_ns)
        while (too_many := len(batches) > MAX_BATCHES) or sum(each.size for each in batches) > MAX_BYTES:
            held: Counter[str] = Counter()
            for each in batches:
                held[device_of(each)] += 1 if too_many else each.size
            greediest = held.most_common(1)[0][0]
            self.remove(batches.pop(list(map(device_of, batches)).index(greediest)))

    def batches(self) -> list[fs.FileInfo]:
        """List the batches' files, in no particular order."""
        return [each for each in self._storage.listing(_FOLDER) if each.extension == "parquet"]

    def read(self, batch: fs.FileInfo) -> bytes:
        """Return a listed batch's payload."""
        return self._storage.read(f"{_FOLDER}/{batch.base_name}")

    def remove(self, batch: fs.FileInfo) -> None:
        """Delete a listed batch and its reason."""
        for suffix in (".txt", ".parquet"):
            self._storage.delete(f"{_FOLDER}/{batch.base_name.removesuffix('.parquet')}{suffix}")


def device_of(batch: fs.FileInfo) -> str:
    """Return the name of the device that sent a quarantined batch."""
    name: str = batch.base_name
    return name.partition(".")[0]
