"""The simulator: Flower Grids, the ClientApp, the backends and the round."""
