"""Runs attacks. It gives each only what its attacker could see, and scores it against the truth."""

__all__: list[str] = []
