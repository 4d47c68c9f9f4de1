"""Internal. Networks, and their weights as one flat vector."""

__all__: list[str] = []
