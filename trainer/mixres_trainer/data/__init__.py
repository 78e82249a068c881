"""From a store or from arrays to the examples on each side of a split."""
