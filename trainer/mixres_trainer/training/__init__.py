"""One training loop, for every model and any mix of resolutions."""
