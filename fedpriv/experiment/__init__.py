"""The experiment file: reading it, overriding its keys and checking it."""
