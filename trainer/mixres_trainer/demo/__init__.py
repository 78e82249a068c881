"""`trainer demo`: the whole loop, driven through the real commands."""
