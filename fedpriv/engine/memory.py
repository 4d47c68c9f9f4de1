"""How much memory this process can still take."""

import psutil

from fedpriv.engine import resources


def free_bytes() -> int:
    """Ray knows a container's limit, but is slow to import: ask only when it matters."""
    if resources.ray_is_available():
        return resources.machine_limits()[1]
    return psutil.virtual_memory().available
