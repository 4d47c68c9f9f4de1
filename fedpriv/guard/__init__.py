"""Internal. Around every run, it senses, predicts, acts, and proves that in the ledger."""

__all__: list[str] = []
