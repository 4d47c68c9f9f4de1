"""A user's table for statistics alone: every row, with no label and no inputs."""

from dataclasses import replace
from pathlib import Path

import numpy as np

from fedpriv.arrays import Indices
from fedpriv.data.dataset import Dataset, digest_of
from fedpriv.data.own_data import Roles
from fedpriv.data.repeats import refuse_copies
from fedpriv.data.tables.cells import name_key
from fedpriv.data.tables.columns import Coded
from fedpriv.data.tables.source import TableSource
from fedpriv.data.tables.table import Table
from fedpriv.errors import InputError
from fedpriv.randomness import Randomness, stable_ids


class UnlabelledTable(TableSource):
    """It stands for `table` where `rounds` is 0. A `label` is then a column like any other."""

    label: str = ""

    @property
    def task(self) -> str:  # type: ignore[override]
        return "classification"

    def roles(self) -> Roles:
        return Roles(self.label, self.client_column, self.person_column)

    def table(self) -> dict[str, object]:
        return {key: value for key, value in super().table().items() if value != ""}

    def require_declared(self) -> None:
        """A column that is not declared is estimated, so only what one file means is refused."""
        if self.skip_rows:
            raise InputError(
                "data.skip_rows counts the rows of one file, and each site has its own. Remove it, "
                "and delete those rows from their file."
            )

    def load(self, randomness: Randomness, unfitted: Indices | None = None) -> Dataset:
        tables, tests = self._sides
        if tests:
            tables[0].notes.append(f"With rounds = 0, the test rows in {tests[0].origin} are idle.")
        data = self._rows_of(tables, self._clients(tables, []))
        # The cells take more memory than the columns, and whatever needs them is now known.
        _ = self._has_own_clients, self._is_one_file
        del self.__dict__["_sides"]
        return self.thinned(data, randomness)

    def read_part(self, path: Path | None, *, test: bool = False) -> Dataset:
        self.require_declared()
        tables = self.read([Path(path)], test=False) if path and not test else []
        return self._rows_of(self._checked(tables), None)

    def _rows_of(self, tables: list[Table], clients: Coded | None) -> Dataset:
        count = sum(map(len, tables))
        if len(tables) > 1:
            refuse_copies(tables, np.concatenate(list(map(_row_digests, tables))))
        data = Dataset(
            inputs=np.zeros((count, 1), dtype=np.float32),
            labels=np.zeros(count, dtype=np.int64),
            train_count=count,
            classes=1,
            sha256="",
            owners=clients.codes if clients else None,
            persons=self._persons(tables, []) if tables else None,
            client_names=tuple(clients.names if clients else ()),
        )
        data = self._with_kept(data, tables, [])
        notes = dict.fromkeys(note for table in tables for note in table.notes)
        cells = (stable_ids(c.tolist()) if c.dtype == object else c for c in data.columns.values())
        ids = (ids for ids in (data.owners, data.persons) if ids is not None)
        return replace(data, sha256=digest_of(data.labels, *ids, *cells), warnings=tuple(notes))


def _row_digests(table: Table) -> Indices:
    """Returns a number for each row, equal where all cells are, in whichever order of columns."""
    digests = np.zeros(len(table), dtype=np.int64)
    for cells in table.columns:
        digests += stable_ids([f"{name_key(cells.name)} {key}" for key in cells.keys])[cells.codes]
    return digests
