"""Turns a run's summary into words, plots and an HTML page."""

__all__: list[str] = []
