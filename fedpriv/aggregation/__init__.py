"""Aggregators that hide updates from the server: secure sums, two servers, and pairwise masks."""

__all__: list[str] = []
