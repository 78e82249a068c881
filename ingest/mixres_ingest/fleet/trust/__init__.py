"""Who belongs to the fleet: its keys, its certificates, and the broker that checks them."""
