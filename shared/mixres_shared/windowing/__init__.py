"""Cutting a recording into a stream's windows. Devices and `ingest import` both come through here."""
