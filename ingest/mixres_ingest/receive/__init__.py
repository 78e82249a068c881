"""`ingest serve`: from the broker to the store, and back with receipts and releases."""
