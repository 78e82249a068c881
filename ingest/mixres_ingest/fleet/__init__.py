"""What goes down to devices: signed releases, policies and requests, and the tracking of what devices do with them.

Start with `api`, whose `Fleet` is the public entry point. `releases`, `policies` and `requests` each sign one kind of
document and add it to the `ledger`. Inside `ingest serve`, the `responder` offers those documents to devices, and
`rollouts` widens or halts each release. `status` reports on all of it, and `trust` has the keys and certificates.
"""
