"""Internal. A whole run: carrying it out, storing it and reopening it."""

__all__: list[str] = []
