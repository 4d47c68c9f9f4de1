"""A whole run: carrying it out, scoring it, storing it, and opening and verifying it again."""

__all__: list[str] = []
