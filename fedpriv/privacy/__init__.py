"""Differential privacy: mechanisms, their accounting, and the claim that a run earns."""

__all__: list[str] = []
