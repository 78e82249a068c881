"""Choosing what devices should send, by trying it on the full-resolution windows at hand."""
