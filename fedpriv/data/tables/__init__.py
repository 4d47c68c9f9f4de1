"""Tables as people save them: from a file's bytes to columns of numbers, dates and categories."""

__all__: list[str] = []
