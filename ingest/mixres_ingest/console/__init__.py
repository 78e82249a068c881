"""What `ingest serve` shows over HTTP: a read-only fleet page on loopback, metrics, and a health check.

Start with `server`, which has the routes. `page` renders the overview from the running `totals`, and the view of a
single `window`.
"""
