"""A whole run: carrying it out, storing it and reopening it."""
