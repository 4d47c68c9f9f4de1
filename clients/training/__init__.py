"""Local training: kernels that give gradients, and one optimiser and one trainer over them."""

__all__: list[str] = []
