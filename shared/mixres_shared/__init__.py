"""The code that two or more parts of mixres use. It is internal: nothing here is public API."""
