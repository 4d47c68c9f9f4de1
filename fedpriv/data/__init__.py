"""Data sets: reading them, encoding their rows, and dividing those among clients."""

__all__: list[str] = []
