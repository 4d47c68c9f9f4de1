"""Attacks, which measure what an observer learns from a run, and the audit of its claim."""

__all__: list[str] = []
