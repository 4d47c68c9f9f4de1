"""What the sources of a user's own rows share: their clients, persons, labels and test rows."""

import itertools
import os
from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import numpy as np
from pydantic import Field, model_validator

from fedpriv.arrays import Flags, Floats, Indices
from fedpriv.data.columns import Column, Columns, Kind
from fedpriv.data.dataset import DataPath, Dataset, Task, digest_of
from fedpriv.data.encoders import Encoder, declared_encoder, fitted_encoder
from fedpriv.data.in_memory import Held
from fedpriv.data.own_clients import clients_by_column, clients_by_site, ids_in
from fedpriv.data.own_labels import checked_labels, guessed_kind
from fedpriv.data.pooled import Dealing, PooledSource
from fedpriv.data.preprocessing import Preprocessing
from fedpriv.data.spellings import name_key
from fedpriv.data.splits import TestShare, rows_to_test
from fedpriv.data.tables import Table, listed, setting_of
from fedpriv.data.values import Coded
from fedpriv.errors import InputError
from fedpriv.randomness import Randomness
from fedpriv.settings.base import OnlyWith
from fedpriv.settings.validation import show

Paths = DataPath | Annotated[list[DataPath], Field(min_length=1)]
_POOL_KEYS = (*Dealing.model_fields, "rows_per_client")


class Roles(NamedTuple):
    """The names of the columns that are not inputs."""

    label: str
    client: str | None
    person: str | None


class Sides(NamedTuple):
    training: list[Table]
    test: list[Table]


class OwnData(PooledSource):
    alternatives = (("test_path", "test_share"),)

    path: Paths | None = None
    """A file. A folder, a pattern such as `sites/*.csv` or a list gives a client for each file,
    unless `client_column` or `partition` is set."""
    test_path: Paths | None = None
    """Test rows, in the same form. They belong to a client if they have its name, in their column
    or as their file."""
    test_share: Annotated[TestShare, OnlyWith("test_path", None)] = 0.2
    """The share of each client's rows to test on."""
    columns: Columns | None = None
    """A table for each declared column. For arrays and images the columns are called `label`,
    `client` and `person`."""

    @model_validator(mode="before")
    @classmethod
    def _explain_task(cls, table: Any) -> Any:
        if isinstance(table, dict) and "task" in table:
            raise InputError(
                "data.task is not a setting: the label's type decides. Under [data.columns.LABEL], "
                'set type = "number" for regression, or type = "category" for classification.'
            )
        return table

    @abstractmethod
    def roles(self) -> Roles: ...

    @abstractmethod
    def read(self, paths: Sequence[Path], *, test: bool) -> list[Table]:
        """Returns a table for each file, with its `site` set."""

    @abstractmethod
    def inputs_of(
        self, tables: Sequence[Table], training: Flags | None
    ) -> tuple[Floats, Preprocessing]:
        """Fits what is not declared on the `training` rows. With None, all must be declared."""

    def may_bring_test_rows(self) -> bool:
        """Tells whether test rows can come from elsewhere than `test_path`."""
        return True

    def read_sides(self) -> Sides:
        if not self.path:
            raise InputError("data.path is missing. Set it to your file or folder.")
        training = self.read(paths_in(self.path), test=False)
        return Sides(training, self.read(paths_in(self.test_path), test=True))

    @cached_property
    def task(self) -> Task:  # type: ignore[override]
        name = self.roles().label
        kind = self.column(name).type or guessed_kind(name, self.column(name), self._sides.training)
        if kind not in ("category", "number"):
            raise InputError(
                f'The label {show(name)} cannot have the type "{kind}". Set '
                f'{setting_of(name, "type")} to "category" or "number".'
            )
        return "classification" if kind == "category" else "regression"

    def column(self, name: str) -> Column:
        stated = self.columns or {}
        return stated.get(name) or self._columns_by_key.get(name_key(name)) or Column()

    def client_count(self) -> int | None:
        client = self.roles().client
        if "clients" in self.model_fields_set:
            return self.clients
        if client and (names := self.column(client).categories):
            return len(names)
        if not client and isinstance(self.path, list) and len(self.path) > 1 and not self._is_dealt:
            return len(self.path)
        return None if self._has_own_clients else self.clients

    def table(self) -> dict[str, Any]:
        table = super().table() | {k: value for k, value in self if isinstance(value, Held)}
        # Written out, these defaults would read as a wish to split or to deal out the rows.
        idle = {"test_share"} if self.may_bring_test_rows() else set()
        is_one_file = isinstance(self.path, str) and os.path.isfile(self.path)  # noqa: PTH113
        if self.roles().client or (self.path and not is_one_file and not self._is_dealt):
            idle.update(_POOL_KEYS)
        return {key: table[key] for key in table if key not in idle - self.model_fields_set}

    def load(self, randomness: Randomness, unfitted: Indices | None = None) -> Dataset:
        """`unfitted` names training rows of the result on which nothing may be fitted."""
        training, test = self._sides
        tables, given = [*training, *test], sum(map(len, training))
        label = self._label_encoder(tables)
        labels, is_labelled = checked_labels(label, tables)
        clients = self._clients(training, test)
        owners, person = clients.codes if clients else None, self.roles().person
        if person and not all(table.find(person) for table in test):
            persons = self._persons(training, len(labels) - given)
        else:
            persons = self._persons(tables)
        tested = np.arange(len(labels)) >= given
        if test and "test_share" in self.model_fields_set:
            raise InputError(f"{test[0].origin} gives the test rows. Remove data.test_share.")
        if not test:
            rows = np.flatnonzero(is_labelled)
            own = [None if ids is None else ids[rows] for ids in (owners, persons)]
            stream = randomness.public("test rows")
            tested[rows] = rows_to_test(len(rows), own[0], own[1], self.test_share, stream)
        trains = is_labelled & ~tested
        fits = trains.copy()
        if unfitted is not None:
            in_use = np.flatnonzero(trains)[self.rows_in_use(int(trains.sum()), randomness)]
            fits[in_use[unfitted]] = False
        if label.fitted and label.type != "category":
            label = self._label_encoder(tables, fits)
            labels = label.labels(tables)[0]
        inputs, preprocessing = self.inputs_of(tables, fits)
        data = self._dataset(tables, inputs, labels, label, preprocessing, clients, persons)
        order = np.concatenate([np.flatnonzero(trains), np.flatnonzero(is_labelled & tested)])
        data = _fingerprinted(data.rearranged(order, train_count=int(trains.sum())))
        # The cells take more memory than the inputs, and whatever needs them is now known.
        _ = self.task, self._has_own_clients
        del self.__dict__["_sides"]
        return self.thinned(data, randomness)

    def require_declared(self) -> None:
        label = self.roles().label
        if not (self.column(label).bounds or self.column(label).categories):
            raise InputError(
                f"{setting_of(label)} gives neither categories nor bounds, so each site would "
                "encode its rows in a way of its own. Declare the label and every input under "
                "[data.columns]; `fedpriv data inspect PATH` drafts that."
            )

    def read_part(self, path: Path | None, *, test: bool = False) -> Dataset:
        self.require_declared()
        label = self._label_encoder([])
        tables = _checked(self.read([Path(path)], test=test)) if path else []
        inputs, preprocessing = self.inputs_of(tables, None)
        labels = np.zeros(0, dtype=np.int64 if label.categories else np.float32)
        rows, persons = np.arange(0), None
        if tables:
            labels, is_labelled = checked_labels(label, tables)
            rows, persons = np.flatnonzero(is_labelled), None if test else self._persons(tables)
        data = self._dataset(tables, inputs, labels, label, preprocessing, None, persons)
        return _fingerprinted(data.rearranged(rows, train_count=0 if test else len(rows)))

    @cached_property
    def _columns_by_key(self) -> dict[str, Column]:
        return {name_key(name): column for name, column in (self.columns or {}).items()}

    @cached_property
    def _sides(self) -> Sides:
        return Sides(*map(_checked, self.read_sides()))

    @property
    def _is_dealt(self) -> bool:
        return "partition" in self.model_fields_set

    @cached_property
    def _has_own_clients(self) -> bool:
        if self.roles().client:
            return True
        return not self._is_dealt and len({table.site for table in self._sides.training}) > 1

    def _label_encoder(self, tables: Sequence[Table], rows: Flags | None = None) -> Encoder:
        name = self.roles().label
        kind: Kind = "category" if self.task == "classification" else "number"
        if (column := self.column(name)).is_public:
            return declared_encoder(name, column)
        parts = [(table, table.column(name, "data.label")) for table in tables]
        rows = np.ones(sum(map(len, tables)), dtype=bool) if rows is None else rows
        return fitted_encoder(name, column, kind, parts, rows)

    def _clients(self, training: list[Table], test: list[Table]) -> Coded | None:
        if not self._has_own_clients:
            return None
        if idle := self.model_fields_set.intersection(_POOL_KEYS) - {"clients"}:
            raise InputError(
                f"data.{min(idle)} is for rows that are dealt out, and these come with their own "
                "clients. Remove it, or remove the clients' column."
            )
        if name := self.roles().client:
            clients = clients_by_column(training, test, name, self.column(name))
        else:
            clients = clients_by_site(training, test)
        if self.client_count() not in (None, len(clients.names)):
            raise InputError(
                f"The data has {len(clients.names):,} clients of its own, not "
                f"{self.client_count():,}: {listed(clients.names)}. Remove data.clients, or for "
                "files that are to be pooled and dealt out, set data.partition."
            )
        return clients

    def _persons(self, tables: Sequence[Table], unnamed_rows: int = 0) -> Indices | None:
        """Each of the last `unnamed_rows` rows is a person of its own."""
        if not (name := self.roles().person):
            return None
        found = ids_in(tables, name, self.column(name), "person")
        return np.concatenate([found.codes, len(found.names) + np.arange(unnamed_rows)])

    def _dataset(
        self,
        tables: Sequence[Table],
        inputs: Floats,
        labels: Any,
        label: Encoder,
        preprocessing: Preprocessing,
        clients: Coded | None,
        persons: Indices | None,
    ) -> Dataset:
        fitted = [part.name for part in (*(preprocessing.columns or ()), label) if part.fitted]
        warnings = list(dict.fromkeys(itertools.chain(*(table.notes for table in tables))))
        if fitted:
            warnings.append(
                f"The scales or categories of {listed(fitted)} were fitted on the private rows. "
                "That is outside the guarantee, and both the model and its saved preprocessing "
                "depend on it. Declare them under [data.columns]; `fedpriv data inspect` drafts it."
            )
        update = {"label": label, "fitted": bool(fitted) or preprocessing.fitted}
        return Dataset(
            inputs=inputs,
            labels=labels,
            train_count=len(labels),
            classes=len(label.class_names) or 1,
            sha256="",
            owners=clients.codes if clients else None,
            persons=persons,
            client_names=tuple(clients.names if clients else ()),
            class_names=label.class_names,
            label_scale=label.scale,
            preprocessing=preprocessing.model_copy(update=update).saved(),
            warnings=tuple(warnings),
        )


def paths_in(setting: str | list[str] | None) -> list[Path]:
    return list(map(Path, [setting] if isinstance(setting, str) else setting or ()))


def _checked(tables: list[Table]) -> list[Table]:
    for table in tables:
        table.require_rows()
    return tables


def _fingerprinted(data: Dataset) -> Dataset:
    """The digest is of what training sees, so a file that was only saved again keeps it."""
    ids = [ids for ids in (data.owners, data.persons) if ids is not None]
    digest = digest_of(data.inputs.reshape(-1), data.labels, *ids, np.array([data.train_count]))
    return replace(data, sha256=digest)
