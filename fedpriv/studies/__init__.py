"""Compares variants of an experiment fairly, over settings and seeds."""
