"""Internal. Runs an experiment on real machines, through Flower's SuperLink and SuperNodes."""

__all__: list[str] = []
