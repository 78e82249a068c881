"""The uplink sends the spool's batches to ingest over MQTT, until each has a receipt.

Start with client.py, which does all the sending and receiving, and passes signed documents on to control/. It asks
delivery.py which batch is due, and budget.py whether the bytes can be spent. Only a receipt makes it give up a batch.
audit.py checks that ingest still has the batches that it confirmed.
"""
