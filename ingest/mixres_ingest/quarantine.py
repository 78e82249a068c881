"""Batches that were rejected for good. Their device deletes them, so this is the last copy."""

from pathlib import Path

from mixres_shared.disk import write_atomically

MAX_BYTES = 256 * 2**20
MAX_BATCHES = 1000


class Quarantine:
    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def keep(self, device: str, digest: str, payload: bytes, reason: str) -> None:
        """Keep a batch beside its reason. Past the cap, the oldest go."""
        self.folder.mkdir(exist_ok=True)
        write_atomically(self.folder / f"{device}.{digest}.parquet", payload)
        write_atomically(self.folder / f"{device}.{digest}.txt", f"{reason}\n".encode(errors="replace"))
        files = sorted((path.stat().st_mtime_ns, path.stat().st_size, path) for path in self.batches())
        total = sum(size for _, size, _ in files)
        for removed, (_, size, path) in enumerate(files):
            if total <= MAX_BYTES and len(files) - removed <= MAX_BATCHES:
                break
            path.unlink()
            path.with_suffix(".txt").unlink(missing_ok=True)
            total -= size

    def batches(self) -> list[Path]:
        return list(self.folder.glob("*.parquet"))
