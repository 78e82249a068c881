"""What two or more parts of mixres use. Internal: nothing here is public API."""
