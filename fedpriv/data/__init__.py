"""Internal. Data sets, and their division among clients."""

__all__: list[str] = []
