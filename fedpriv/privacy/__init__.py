"""Internal. Privacy maths and bookkeeping. Nothing here imports Flower, Ray or torch."""

__all__: list[str] = []
