"""Cuts a recording into a stream's windows, for devices and for `ingest import` alike.

Start at `windower.Windower`. It finds the stream's `channels` in the recording, splits the samples into `runs` of a
steady rate, puts each run on a regular `grid`, and leaves the rest to `cutting`.
"""
