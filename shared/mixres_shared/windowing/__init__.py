"""Cuts a recording into a stream's windows, for devices and for `ingest import` alike.

Start at `windower.Windower`. It finds the stream's `channels` in the recording, and cuts them on a regular `grid`.
"""
