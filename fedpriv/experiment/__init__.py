"""The experiment file: reading it, overriding its keys, checking it and drafting one."""

__all__: list[str] = []
