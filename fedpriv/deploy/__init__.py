"""Runs an experiment across real processes and machines, on Flower's SuperLink and SuperNodes."""
