"""Prints what an environment's packages require of others, as a list for pip.

The Dockerfile runs this file by its path, where only fedpriv and its plugins are installed.
"""

import re
from collections.abc import Iterable
from importlib import metadata

# It brings Ray, which only simulations use.
_SIMULATION = "flwr[simulation]"


def needs_of(distributions: Iterable[metadata.Distribution]) -> list[str]:
    """Extras are left out. So are the packages themselves, which no index need have."""
    required = {_name(found.name): found.requires or () for found in distributions}
    return sorted(
        {
            line
            for lines in required.values()
            for line in lines
            if _name(line) not in required
            and not line.startswith(_SIMULATION)
            and not re.search(r";.*\bextra\b", line)
        }
    )


def _name(requirement: str) -> str:
    return re.sub(r"[-_.]+", "-", re.split(r"[^\w.-]", requirement)[0]).lower()


if __name__ == "__main__":
    print(*needs_of(metadata.distributions()), sep="\n")
