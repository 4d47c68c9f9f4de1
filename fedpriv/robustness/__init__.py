"""Internal. The interfaces of robust rules and of poisoners, and the geometry that both use."""

__all__: list[str] = []
