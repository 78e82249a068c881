"""Running the fleet: signing releases, policies and requests, and following what devices make of them."""
