"""Internal. The simulator: Flower Grids, the ClientApp, the backends and the round."""

__all__: list[str] = []
