"""The simulations and experiments of two papers, which `trainer experiment` runs.

The papers are "On What We Can Learn from Low-Resolution Data" by Frehr, Pontoppidan, Nassar and Alstrøm, and "Adaptive
Resolution Residual Networks" by Demeule, Sandhu and Berseth. Read `results` first, which keeps finished work on disk.
For the first paper's theory, `simulation` trains the small networks, `bounds` reports on them, and `toy` is the linear
example. For the training experiments, `published` and `corpus` read the data and `fits` trains on it;
`mixed_resolution` then compares fits as the first paper does, and `arrn_curve` as the second does.
"""
