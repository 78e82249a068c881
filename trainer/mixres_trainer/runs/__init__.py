"""From a run to a signed release, and from there to the devices. None of it needs torch."""
