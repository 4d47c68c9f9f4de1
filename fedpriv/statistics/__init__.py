"""What a run asks about the data beside training: statistics, preprocessing and scores."""

__all__: list[str] = []
