"""Writes the one folder that may be shared: what may go into it, its audit, and its ONNX file."""

__all__: list[str] = []
