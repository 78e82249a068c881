"""The store: four Delta tables and the small files beside them, in a local folder or on S3.

Writing starts with `store`, which defines the tables and their columns. Each is a `table`, whose commits go through its
Delta `log`, on top of a `storage`. `upkeep` merges and sorts a table's files as it grows, and `migration` brings the
store of an earlier release up to date.

Reading starts with a `snapshot`, which has each window once, with its annotations. It reads the `index`, and has the
`indexer` compute what that lacks. The rules are in `annotator` and the `.sql` files, which DuckDB
runs through `sql`.

The other modules each keep one kind of record: `batch_ledger` which batches have arrived, `erasures` who has been
erased, `roster` each device's last heartbeat, and `quarantine` the batches that were rejected.
"""
