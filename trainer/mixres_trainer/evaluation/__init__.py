"""What a model scores, and how people are shown it."""
