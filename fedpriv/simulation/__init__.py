"""Simulated clients, in this process or on Ray, with their dropouts and poisoners."""

__all__: list[str] = []
