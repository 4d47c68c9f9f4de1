"""Internal. Sums that hide their parts, and signatures. They know nothing of Flower or models."""

__all__: list[str] = []
