"""A user's table for statistics alone: every row, with no label and no inputs."""

from fedpriv.data.tables.source import TableSource


class UnlabelledTable(TableSource):
    """It stands for `table` where `rounds` is 0."""
