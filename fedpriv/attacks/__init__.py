"""Internal. Measures of what an observer learns from a run."""

__all__: list[str] = []
