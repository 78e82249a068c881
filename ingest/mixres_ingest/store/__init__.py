"""The store: four Delta tables and the small files beside them, in a local folder or on S3.

Start with `store`, which defines the tables and their columns. Each is a `table`, whose commits go through its Delta
`log`, on top of a `storage`. `upkeep` merges a table's files as it grows.

The other modules each keep one kind of record: `timelines` has what diaries say, `erasures` who has been erased,
`roster` each device's last heartbeat, and `quarantine` the batches that were rejected.
"""
