"""Internal. Checks a run's ledger, its signatures and the files that they bind."""

__all__: list[str] = []
