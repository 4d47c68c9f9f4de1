"""A user's arrays as a data set: from .npz files or from Python."""

from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Annotated, Self

from pydantic import Field

from fedpriv.arrays import Flags, Floats
from fedpriv.data.array_files import (
    CLIENT,
    LABEL,
    PERSON,
    are_images,
    finite_inputs,
    joined,
    read_npz,
    side_of,
    table_of_arrays,
)
from fedpriv.data.dataset import Features
from fedpriv.data.in_memory import InMemory, value_of
from fedpriv.data.limits import MOST_AXES
from fedpriv.data.own_clients import site_names
from fedpriv.data.own_data import OwnData, Roles, Sides, paths_in
from fedpriv.data.preprocessing import Pictures, Preprocessing
from fedpriv.data.table_files import files_at
from fedpriv.data.tables import Table
from fedpriv.errors import InputError
from fedpriv.settings.base import Count


class TensorSource(OwnData):
    """Its rows are arrays. Bytes with a height and a width are images; others stay as they are."""

    features: Features | None = None
    """How images are scaled, as for the named sets. `uint8` arrays with a height and a width are
    images; other arrays reach the model unchanged."""

    def suited_to(self, features: Features) -> Self:
        return self.model_copy(update={"features": self.features or features})

    def tensor_inputs(
        self, tables: Sequence[Table], shape: Sequence[int] | None
    ) -> tuple[Floats, Preprocessing]:
        first = tables[0].tensor if tables else None
        if first is None or not are_images(first):
            inputs = finite_inputs(tables, shape)
            return inputs, Preprocessing(array_shape=list(inputs.shape[1:]))
        images = joined(tables, shape)
        pictures = Pictures(shape=list(images.shape[1:]), features=self.features or "pixels")
        return pictures.inputs(images), Preprocessing(pictures=pictures)


class Arrays(TensorSource):
    """Your own inputs and labels: an .npz file, one for each site, or arrays from Python."""

    alternatives = (*OwnData.alternatives, ("path", "inputs"), ("test_path", "test_inputs"))  # type: ignore[assignment]

    inputs: InMemory | None = None
    """From Python, an array with a row for each example."""
    labels: InMemory | None = None
    """From Python, each row's label."""
    client_ids: InMemory | None = None
    """From Python, each row's client."""
    person_ids: InMemory | None = None
    """From Python, whom each row is about."""
    test_inputs: InMemory | None = None
    """From Python, the test rows."""
    test_labels: InMemory | None = None
    """From Python, the test rows' labels."""
    shape: Annotated[list[Count], Field(min_length=1, max_length=MOST_AXES - 1)] | None = None
    """The shape of one row, with channels first."""

    def roles(self) -> Roles:
        return self._roles

    def read_sides(self) -> Sides:
        test = self.read(paths_in(self.test_path), test=True)
        if self.test_inputs:
            given = {"inputs": value_of(self.test_inputs), LABEL: value_of(self.test_labels)}
            test = [table_of_arrays("data.test_inputs", given)]
        if self.inputs:
            keys = {"inputs": "inputs", LABEL: "labels", CLIENT: "client_ids", PERSON: "person_ids"}
            given = {role: value_of(getattr(self, key)) for role, key in keys.items()}
            return Sides([table_of_arrays("data.inputs", given)], test)
        if not self.path:
            raise InputError("data.path is missing. Set it to an .npz file, or give data.inputs.")
        files = self._files(paths_in(self.path), test=False)
        training, within = ([f[side] for f in files if side in f] for side in ("train", "test"))
        if not training:
            raise InputError(f"{within[0].origin} holds only test rows. Check data.path.")
        return Sides(training, test or within)

    def read(self, paths: Sequence[Path], *, test: bool) -> list[Table]:
        return [side_of(file, test=test) for file in self._files(paths, test=test)]

    def require_declared(self) -> None:
        super().require_declared()
        if not self.shape:
            raise InputError(
                "data.shape is missing, so the sites could differ in it. Set it to the shape of "
                "one row, such as [20], or [3, 32, 32] for colour images."
            )

    def inputs_of(
        self, tables: Sequence[Table], training: Flags | None
    ) -> tuple[Floats, Preprocessing]:
        return self.tensor_inputs(tables, self.shape)

    @cached_property
    def _roles(self) -> Roles:
        # A party that holds no file goes by the columns that are declared.
        has_rows = self.inputs or (self.path and all(p.exists() for p in paths_in(self.path)))
        names = {c.name for c in self._sides.training[0].columns} if has_rows else self.columns
        client, person = (role if role in (names or ()) else None for role in (CLIENT, PERSON))
        return Roles(LABEL, client, person)

    def _files(self, paths: Sequence[Path], *, test: bool) -> list[dict[str, Table]]:
        notes: list[str] = []
        others = () if test else paths_in(self.test_path)
        files = [file for path in paths for file in files_at(path, (".npz",), notes, others)]
        found = list(map(read_npz, files))
        for sides, site in zip(found, site_names(files), strict=True):
            for table in sides.values():
                table.site = site
                table.notes += notes
        return found
