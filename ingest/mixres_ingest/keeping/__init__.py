"""Keeping and losing data. `runs.py` carries an erasure into the runs that the trainer has written."""
