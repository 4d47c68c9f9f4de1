"""Images: the named sets, and a user's own folders."""

__all__: list[str] = []
