"""Training one model on windows at any mix of resolutions.

Read `recipe` first: it holds every setting. `job` sets up one model on one split and hands it to `loop`. At each step
`sampler` chooses the windows, `batches` loads them and applies `augment`, and `objective` gives the loss.
`initialisation` makes the starting weights, `checkpoint` stores them, and `process_group` joins the processes of a fit
under torchrun.
"""
