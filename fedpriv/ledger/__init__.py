"""The signed record of what a run was allowed, charged and released."""

__all__: list[str] = []
