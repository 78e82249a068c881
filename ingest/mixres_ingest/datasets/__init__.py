"""What users do with the store: import, label, select, query and export.

To see how windows are read, start with `dataset`, which takes a stream from the `catalogue` and a `selection` of it,
and then `export`. `queries` runs users' own SQL. `predictions` exports what models have said, with the help of `bouts`.

Two modules write. `importing` adds recordings, in view of what was `imported` before. `labelling` adds what `diary` has
read.

Summaries travel between stores as files through `batch_export` and `batch_import`, which also takes a device's card.
"""
