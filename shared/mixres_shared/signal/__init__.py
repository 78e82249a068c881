"""Reduces windows to summaries, and turns either into a model's input. Nothing here does any I/O.

A `resolution` pairs one of the `methods` with one of the `quantisers`. The `front_end` makes what a model reads.
"""
