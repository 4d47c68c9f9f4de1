"""Internal. A run's results, put into words, tables and plots."""

__all__: list[str] = []
