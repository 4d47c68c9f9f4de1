"""The built-in attacks. They get a view of a run, and can import no part of it."""

__all__: list[str] = []
