"""Runs attacks: it records or replays their views, keeps the truth, and makes the controls."""
