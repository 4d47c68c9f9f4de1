"""Internal. Typed settings: their base class, their messages and the plugins that carry them."""

__all__: list[str] = []
