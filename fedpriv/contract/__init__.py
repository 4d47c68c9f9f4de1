"""Tools for the authors of plugins: `fedpriv new` writes one, and `fedpriv check` tests it."""

__all__: list[str] = []
