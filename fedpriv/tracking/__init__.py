"""Internal. Sends a run's numbers to TensorBoard and MLflow, which are optional extras."""

__all__: list[str] = []
