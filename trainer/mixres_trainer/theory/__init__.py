"""How much less a window teaches a model when it arrives at low resolution.

This implements section 4 of Frehr, Pontoppidan, Nassar and Alstrøm, "On What We Can Learn from Low-Resolution Data".
Read `influence` first, which has the equations. `study` applies them to a user's windows by training an ensemble, and
`findings` holds the result with its tables and plot.
"""

DRAWS = 12
"""The default number of models in each fold's ensemble."""
