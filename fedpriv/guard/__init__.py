"""The guard around every run: it senses, predicts, acts, and proves that in the ledger."""
