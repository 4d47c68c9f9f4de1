"""Deployments on real sites: their files, their server and nodes, and what starts them."""

__all__: list[str] = []
