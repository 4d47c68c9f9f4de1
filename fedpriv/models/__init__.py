"""Torch modules: the built-in ones, building a user's own, and seeing one as a flat vector."""

__all__: list[str] = []
