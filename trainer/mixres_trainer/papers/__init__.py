"""The papers' simulations and experiments."""
