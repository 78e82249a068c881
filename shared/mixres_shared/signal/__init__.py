"""Resolutions, quantisers and views: pure functions on arrays."""
