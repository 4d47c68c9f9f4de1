"""A user's arrays as a data set: from .npz files or from Python."""

import zipfile
from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Annotated, Any, Self

import numpy as np
from numpy.typing import NDArray
from pydantic import Field

from fedpriv.arrays import Flags, Floats
from fedpriv.data.dataset import Features, InMemory, value_of
from fedpriv.data.files import MOST_AXES, require_numbers, require_small_archive
from fedpriv.data.own_data import OwnData, Roles, Sides, paths_in
from fedpriv.data.preprocessing import Pictures, Preprocessing
from fedpriv.data.roles import site_names
from fedpriv.data.tables.reading import files_at, require_file
from fedpriv.data.tables.table import Table, listed, table_of_frame
from fedpriv.errors import InputError
from fedpriv.settings.base import Count

LABEL, CLIENT, PERSON = "label", "client", "person"
_INPUTS = "inputs"
# What files call each array, once "train" or "test" is taken off its name.
_NAMES = {
    _INPUTS: ("inputs", "x", "images", "features", "data", "arr_0"),
    LABEL: ("labels", "y", "label", "target", "targets", "arr_1"),
    CLIENT: ("client_ids", "clients", "client", "groups"),
    PERSON: ("person_ids", "persons", "person"),
}


def read_npz(path: Path) -> dict[str, Table]:
    """Returns the file's "train" and "test" rows, as far as it has them."""
    sides: dict[str, dict[str, Any]] = {}
    unknown = []
    for name, values in _arrays_in(path).items():
        words = name.lower().split("_")
        bare = "_".join(word for word in words if word not in ("train", "test"))
        role = next((role for role, names in _NAMES.items() if bare in names), None)
        side = sides.setdefault("test" if "test" in words else "train", {}) if role else {}
        if role is None or role in side:
            unknown.append(name)
        else:
            side[role] = values
    if not sides or any(_INPUTS not in side for side in sides.values()):
        raise InputError(
            f"{path} holds no inputs{f' among {listed(unknown)}' if unknown else ''}. Save it "
            "with numpy.savez(path, inputs=..., labels=...)."
        )
    tables = {name: table_of_arrays(str(path), side) for name, side in sides.items()}
    if unknown:
        next(iter(tables.values())).notes.append(f"In {path}, {listed(unknown)} were not read.")
    return tables


def side_of(sides: Mapping[str, Table], *, test: bool) -> Table:
    """A file that has only one side serves as either."""
    return sides.get("test" if test else "train") or next(iter(sides.values()))


def table_of_arrays(origin: str, arrays: Mapping[str, Any]) -> Table:
    """Takes "inputs", and under their roles' names any labels, clients and persons."""
    import pandas as pd

    inputs = _as_array(origin, _INPUTS, arrays[_INPUTS])
    if inputs.dtype.kind not in "biuf" or not 0 < inputs.ndim <= MOST_AXES or not inputs.size:
        raise InputError(
            f"{origin}: the inputs are {inputs.dtype} of shape {list(inputs.shape)}. Give numbers "
            f"with a row for each example and at most {MOST_AXES} axes, or use a table."
        )
    require_numbers(inputs.size, "Use fewer rows.")
    columns = {}
    for role in (LABEL, CLIENT, PERSON):
        if arrays.get(role) is not None:
            values = _as_array(origin, role, arrays[role])
            if values.shape not in ((len(inputs),), (len(inputs), 1)):
                raise InputError(
                    f"{origin}: the {role}s have the shape {list(values.shape)}, and the inputs "
                    f"{len(inputs):,} rows. Give one {role} for each row, not a one-hot matrix."
                )
            values = values.reshape(-1)
            wide = {"S": str, "f": np.float64}.get(values.dtype.kind)
            columns[role] = values.astype(wide or values.dtype.newbyteorder("="))
    table = table_of_frame(pd.DataFrame(columns, index=range(len(inputs))), origin)
    table.tensor = _channels_first(inputs) if are_images(inputs) else inputs
    return table


def are_images(inputs: NDArray[Any]) -> bool:
    return inputs.dtype == np.uint8 and inputs.ndim in (3, 4)


def joined(tables: Sequence[Table], shape: Sequence[int] | None = None) -> NDArray[Any]:
    """Returns the tables' arrays as one. Each row must have the `shape`, or else the first's."""
    tensors = [table.tensor for table in tables if table.tensor is not None]
    tensors = [tensor[:, None] if tensor.ndim == 1 else tensor for tensor in tensors]
    wanted = list(shape or tensors[0].shape[1:])
    for table, tensor in zip(tables, tensors, strict=True):
        if list(tensor.shape[1:]) != wanted or are_images(tensor) != are_images(tensors[0]):
            raise InputError(
                f"{table.origin} has rows of {tensor.dtype} and shape {list(tensor.shape[1:])}. "
                f"Give it rows of shape {wanted}, and of the same type as the others."
            )
    require_numbers(sum(tensor.size for tensor in tensors), "Use fewer rows.")
    if len(tensors) == 1:
        return np.ascontiguousarray(tensors[0])
    return np.concatenate(tensors) if tensors else np.zeros((0, *wanted), dtype=np.uint8)


def finite_inputs(tables: Sequence[Table], shape: Sequence[int] | None = None) -> Floats:
    with np.errstate(over="ignore"):
        inputs = joined(tables, shape).astype(np.float32, copy=False)
    is_finite = np.asarray(np.isfinite(inputs).all(axis=tuple(range(1, inputs.ndim))))
    for table in tables:
        own, is_finite = is_finite[: len(table)], is_finite[len(table) :]
        if not own.all():
            raise InputError(
                f"{table.origin}, row {own.argmin() + 1}: an input is NaN or infinite. Fill it in, "
                "or give the rows as a table, which may have gaps."
            )
    return inputs


def _arrays_in(path: Path) -> dict[str, Any]:
    require_file(path)
    try:
        if zipfile.is_zipfile(path):
            require_small_archive(path)
            with np.load(path, allow_pickle=False) as file:
                return dict(file)
        return {_INPUTS: np.load(path, allow_pickle=False)}
    except InputError:
        raise
    # NumPy's parser of headers raises many kinds of error on damage.
    except Exception as error:
        raise InputError(
            f"{path} cannot be read as plain arrays ({type(error).__name__}). Save it with "
            "numpy.savez, from arrays of numbers or strings; Python objects are never unpickled."
        ) from error


def _as_array(origin: str, role: str, given: Any) -> NDArray[Any]:
    try:
        return np.asarray(given.detach().cpu() if hasattr(given, "detach") else given)
    except (ValueError, TypeError) as error:
        raise InputError(f"{origin}: the {role} are no array ({error}). Even them out.") from None


def _channels_first(images: NDArray[Any]) -> NDArray[Any]:
    if images.ndim == 3:
        return images[:, None]
    is_last = images.shape[3] in (1, 3, 4) and images.shape[1] not in (1, 3)
    return images.transpose(0, 3, 1, 2) if is_last else images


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
