"""Everything that crosses the network, and nothing that touches it."""
