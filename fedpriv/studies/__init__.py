"""Studies, which tune variants of an experiment alike and compare them over seeds."""

__all__: list[str] = []
