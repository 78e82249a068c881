"""The public functions that make a run and use it. A run is a folder with a trained model and the record of its fit.

Read in this order:

1. `run.py` defines the folder and its record.
2. `fit.py` makes a run. It opens the data with `origin.py`, keeps its checkpoints with `workspace.py`, and writes the
   HTML page with `report.py`.
3. `evaluate.py` tests a run's model again, and `export.py` writes the model file again or in 8 bits.
4. `deploy.py` signs the model as a release, if it passes `release_checks.py`.

Opening a run and deploying it need no torch.
"""
