"""Training many small models on windows in memory, to compare ways of sending them.

The planner, the influence study and the papers' experiments all build on this. Read `planning_data` first, which
chooses the windows and their folds, then `sample`, which holds them in memory. `trial` trains a model as if they had
arrived at other resolutions, and `workers` runs many trials at once. `traffic` says what sending them would cost.
"""

TRIAL_STEPS = 300
"""The default number of optimiser steps in one trial."""
