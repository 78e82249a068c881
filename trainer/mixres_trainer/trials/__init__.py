"""Training many small models on windows in memory, to compare ways of sending them."""

TRIAL_STEPS = 300
