"""The spool is the device's bounded queue on disk, where summaries wait until ingest has confirmed them.

Start with spool.py. A summary is appended to a journal (journal.py), which is later sealed into a Parquet batch. The
batch leaves by a receipt or by eviction, and counters.py counts its rows either way. progress.py lets a restart skip
the windows that were spooled before. delivered.py remembers confirmed batches, in case the store is restored from a
backup. ring.py reuses journals to keep recent windows at full resolution. erasing.py finds an erased person's rows.
"""
