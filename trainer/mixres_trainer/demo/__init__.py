"""`trainer demo`, which takes recordings round the whole loop by running the real commands.

`task.py` finds the recordings, and decides which are imported, sent and held out. `steps.py` then runs ingest, the
emulated devices and the trainer on them.
"""
