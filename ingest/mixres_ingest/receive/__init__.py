"""The way from the broker to the store: a batch is queued, validated and committed, and only then gets its receipt.

Read `inbox` first, where messages wait their turn, and then `intake`, which turns batches into receipts. The intake
uses `validation` to read a batch that anyone may have written, and that uses `parquet_limits` to refuse one that would
expand too far. `broker` is the embedded broker, for trying mixres on one machine.
"""
