"""The bounded queue on disk: journals that grow, and the batches that they are sealed into."""
