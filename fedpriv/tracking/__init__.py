"""Sends a run's numbers to TensorBoard and MLflow."""

__all__: list[str] = []
