"""Internal. Tests a claimed epsilon from below, with canaries."""

__all__: list[str] = []
