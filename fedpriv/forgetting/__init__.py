"""Takes a client out of a finished run."""

__all__: list[str] = []
