"""Typed settings with clear error messages, and the lookup of plugins by name."""

__all__: list[str] = []
