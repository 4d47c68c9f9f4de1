"""What a run computes: the structure of a batch, the loss and the scores."""

__all__: list[str] = []
