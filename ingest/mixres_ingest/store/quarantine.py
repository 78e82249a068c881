"""Batches that were rejected for good. Their device deletes them, so this is the last copy."""

from collections import Counter

from pyarrow import fs

from mixres_ingest.store.storage import Storage

MAX_BYTES = 256 * 2**20
MAX_BATCHES = 1000
_FOLDER = "quarantine"


class Quarantine:
    def __init__(self, storage: Storage) -> None:
        self._storage = storage

    def __str__(self) -> str:
        return f"{self._storage}/{_FOLDER}"

    def keep(self, device: str, digest: str, payload: bytes, reason: str) -> None:
        """Keep a batch beside its reason. Past a cap, the device that holds the most loses its oldest."""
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
        return [each for each in self._storage.listing(_FOLDER) if each.extension == "parquet"]

    def read(self, batch: fs.FileInfo) -> bytes:
        return self._storage.read(f"{_FOLDER}/{batch.base_name}")

    def remove(self, batch: fs.FileInfo) -> None:
        for suffix in (".txt", ".parquet"):
            self._storage.delete(f"{_FOLDER}/{batch.base_name.removesuffix('.parquet')}{suffix}")


def device_of(batch: fs.FileInfo) -> str:
    name: str = batch.base_name
    return name.partition(".")[0]
