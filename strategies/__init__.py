"""Code that runs on the server. It imports the core, and never `fedpriv.clients`."""

from .operators import caf, shrink_stack

__all__ = ["caf", "shrink_stack"]
