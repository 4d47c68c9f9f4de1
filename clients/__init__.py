"""Internal. Code that runs on a device. It imports the core, and never `fedpriv.strategies`."""

__all__: list[str] = []
