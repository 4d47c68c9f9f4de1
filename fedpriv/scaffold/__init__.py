"""Writes a new plugin as an installable package."""
