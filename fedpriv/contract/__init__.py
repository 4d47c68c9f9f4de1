"""Internal. The checks that every plugin must pass, built in or not."""

__all__: list[str] = []
