"""How much a window loses by arriving at low resolution, after section 4 of Frehr et al."""

DRAWS = 12
