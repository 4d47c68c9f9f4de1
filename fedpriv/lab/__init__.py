"""Internal. Runs attacks: records or replays their views, keeps the truth, makes the controls."""

__all__: list[str] = []
