"""The command line. Each command imports its work late, so that `--help` answers at once."""

__all__: list[str] = []
