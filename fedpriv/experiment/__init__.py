"""Internal. The experiment file: reading it, overriding its keys and checking it."""

__all__: list[str] = []
