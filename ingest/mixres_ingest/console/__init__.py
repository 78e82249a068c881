"""The read-only fleet page that `ingest serve` shows on loopback."""
