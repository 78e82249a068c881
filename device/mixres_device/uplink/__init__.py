"""Sending the spool's batches to ingest over MQTT, within the byte budget, until each has a receipt."""
