"""What users do with the store: import, label, select, export and erase.

To see how windows are read, start with `catalogue`, which lists the streams at a version, then `selection`, `dataset`
and `export`. `predictions` exports what models have said, with the help of `bouts`. Three modules write: `importing`
adds recordings, `labelling` adds what `diary` has read, and `erasing` removes a subject or a device.
"""
