"""Inference runs the current release's model on windows, and hands on its predictions.

Start with runner.py. A feed submits its windows to the ModelRunner, which classifies them on a thread of its own, and
puts the predictions in the spool. hooks.py passes each one to the user's code as well. offline.py classifies files,
with no agent.
"""
