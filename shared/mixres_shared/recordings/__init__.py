"""File readers: audio, delimited text, Parquet, Edge Impulse JSON and images, all as one `Recording`."""

from mixres_shared.recordings.formats import SUFFIXES, open_recording
from mixres_shared.recordings.recording import Block, ReadOptions, Recording

__all__ = ["SUFFIXES", "Block", "ReadOptions", "Recording", "open_recording"]
