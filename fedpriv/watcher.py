"""Whoever follows a run while it goes on: its progress, and its warnings."""

import logging
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any


class Watcher:
    """Shows nothing. The command line's subclass shows progress."""

    def stage_began(self, name: str, rounds: int) -> None:
        pass

    def round_ended(self, metrics: Mapping[str, Any]) -> None:
        pass


class Warnings:
    """Tells each warning once, at once, and keeps it for the summary."""

    def __init__(self, logger: str = "fedpriv") -> None:
        self._log = logging.getLogger(logger)
        self.told: list[str] = []

    def tell(self, *sentences: str) -> None:
        for sentence in sentences:
            if sentence not in self.told:
                self.told.append(sentence)
                self._log.warning("%s", sentence)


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
