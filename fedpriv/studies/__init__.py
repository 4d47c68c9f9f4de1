"""Internal. Compares variants of an experiment fairly, over settings and seeds."""

__all__: list[str] = []
