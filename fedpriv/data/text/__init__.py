"""Texts as a data set: their files, their tokens, and the source that joins the two."""

__all__: list[str] = []
