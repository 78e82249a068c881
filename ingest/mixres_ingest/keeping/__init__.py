"""Keeping data, and losing it on purpose.

`backup` copies a fleet while it runs, and `verification` checks a store or a copy. `retention` lets old resolutions
expire, by the `retention_rules`. `erasure` removes a person as `erasure_plan` finds them, and with the help of `runs`,
`known_backups` and `exports` follows their data out of the store.
"""
