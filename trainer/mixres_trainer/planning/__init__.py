"""Choosing what devices should send, by trying the options on the full-resolution windows in the store.

Read `planner` first: its `plan` goes from a budget or a tolerated loss to a policy file. `search` lists the options,
scores each by cross-validation, and decides which to try next. `caveats` says when the data is too little to tell, and
`plan` holds the result with its table, plot and policy.
"""
