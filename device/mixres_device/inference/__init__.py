"""Running a model on windows, and handing its predictions to the spool and to the user's code."""
