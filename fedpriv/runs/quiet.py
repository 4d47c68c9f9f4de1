"""Holds back the warnings of runs that the user did not start one by one."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def quietly() -> Iterator[None]:
    """Each run's warnings still go into its summary."""
    logger = logging.getLogger("fedpriv")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        yield
    finally:
        logger.setLevel(level)
