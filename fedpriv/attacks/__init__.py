"""Measures of what an observer learns from a run."""
