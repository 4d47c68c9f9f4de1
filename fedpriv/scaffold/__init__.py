"""Internal. Writes a new plugin as an installable package."""

__all__: list[str] = []
