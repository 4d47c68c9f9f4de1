"""The cryptography of secure aggregation and of the two-server protocol."""

__all__: list[str] = []
