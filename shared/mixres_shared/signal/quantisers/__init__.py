"""Quantisers turn those values into integers."""
