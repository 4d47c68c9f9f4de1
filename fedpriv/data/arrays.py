"""A user's arrays as a data set: from .npz files or from Python."""

import zipfile
from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Annotated, Any, Self, TypeVar

import numpy as np
from numpy.typing import NDArray
from pydantic import Field, PrivateAttr

from fedpriv.arrays import Flags
from fedpriv.data.dataset import EDGE_FEATURES, Features, InMemory, value_of
from fedpriv.data.files import MOST_AXES, require_numbers, require_small_archive
from fedpriv.data.given import CLIENT as CLIENT
from fedpriv.data.given import INPUTS, NAMES, Given, Values, given_rows, pad
from fedpriv.data.given import LABEL as LABEL
from fedpriv.data.given import PERSON as PERSON
from fedpriv.data.own_data import OwnData, Roles, Sides, paths_in
from fedpriv.data.preprocessing import Pictures, Preprocessing
from fedpriv.data.roles import site_names
from fedpriv.data.row_format import InputFormat, RowFormat, WideKind, named_inputs, parts_of
from fedpriv.data.tables.reading import files_at, require_file
from fedpriv.data.tables.table import Table, listed, table_of_frame
from fedpriv.data.targets import Targets, checked_targets, guessed_wide_kind
from fedpriv.errors import InputError
from fedpriv.settings.base import Count, show

# In a file, these are named inputs, as is every array whose name starts with "inputs_".
_NAMED_INPUTS = ("input_ids", "attention_mask", "token_type_ids", "pixel_values")
_Side = TypeVar("_Side", Table, Given)
_Padding = Annotated[int, Field(ge=-(2**31), le=2**31)]
_Shape = Annotated[list[Count], Field(max_length=MOST_AXES - 1)]


def read_npz(path: Path) -> dict[str, Table]:
    """Returns the file's "train" and "test" rows, as far as it has them."""
    return {name: table_of_given(given) for name, given in given_in(path).items()}


def given_in(path: Path) -> dict[str, Given]:
    sides: dict[str, dict[str, Any]] = {}
    named: dict[str, dict[str, Any]] = {}
    unread: dict[str, list[str]] = {"": []}
    for name, values in _arrays_in(path).items():
        words = name.split("_")
        bare = "_".join(word for word in words if word.lower() not in ("train", "test"))
        which = "test" if "test" in map(str.lower, words) else "train"
        role = next((role for role, names in NAMES.items() if bare.lower() in names), None)
        if bare in _NAMED_INPUTS or bare.startswith(f"{INPUTS}_"):
            named.setdefault(which, {})[bare.removeprefix(f"{INPUTS}_")] = values
            unread.setdefault(which, []).append(name)
        elif role is None or role in sides.get(which, ()):
            unread[""].append(name)
        else:
            sides.setdefault(which, {})[role] = values
    for which in (which for which in named if INPUTS not in sides.setdefault(which, {})):
        sides[which][INPUTS] = named[which]
        del unread[which]
    unknown = [name for names in unread.values() for name in names]
    if not sides or any(INPUTS not in side for side in sides.values()):
        raise InputError(
            f"{path} holds no inputs{f' among {listed(unknown)}' if unknown else ''}. Save it "
            "with numpy.savez(path, inputs=..., labels=...)."
        )
    found = {name: given_rows(str(path), side) for name, side in sides.items()}
    if unknown:
        next(iter(found.values())).notes.append(f"In {path}, {listed(unknown)} were not read.")
    return found


def side_of(sides: Mapping[str, _Side], *, test: bool) -> _Side:
    """A file that has only one side serves as either."""
    return sides.get("test" if test else "train") or next(iter(sides.values()))


def table_of_arrays(origin: str, arrays: Mapping[str, Any]) -> Table:
    """Takes "inputs", and under their roles' names any labels, clients and persons."""
    return table_of_given(given_rows(origin, arrays))


def table_of_given(given: Given) -> Table:
    """Its sequences must have been padded."""
    import pandas as pd

    origin, parts = given.origin, {}
    for name, values in given.inputs.items():
        own = parts[name] = _whole(origin, name or INPUTS, values)
        if own.dtype.kind not in "biuf" or not 0 < own.ndim <= MOST_AXES or not own.size:
            raise InputError(
                f"{origin}: the {name or INPUTS} are {own.dtype} of shape {list(own.shape)}. Give "
                f"numbers with a row for each example and at most {MOST_AXES} axes, or use a table."
            )
    if len(counts := {len(own) for own in parts.values()}) > 1:
        raise InputError(
            f"{origin}: the inputs {listed(list(parts))} have {show(sorted(counts))} rows. Give "
            "each a row for each example."
        )
    require_numbers(sum(own.size for own in parts.values()), "Use fewer rows.")
    rows, columns, targets = counts.pop(), {}, None
    for role, held in given.others.items():
        values = _whole(origin, role, held)
        if values.shape in ((rows,), (rows, 1)):
            wide = {"S": str, "f": np.float64}.get(values.dtype.kind)
            columns[role] = values.reshape(-1).astype(wide or values.dtype.newbyteorder("="))
        elif role == LABEL and values.shape[:-1] == (rows,) and values.dtype.kind in "biuf":
            targets = values
        else:
            raise InputError(
                f"{origin}: the {role}s have the shape {list(values.shape)}, and the inputs "
                f"{rows:,} rows. Give one {role} for each row"
                f"{', or a row of numbers' if role == LABEL else ''}."
            )
    table = table_of_frame(pd.DataFrame(columns, index=range(rows)), origin)
    inputs = parts[""] if "" in parts else named_inputs({n: _typed(a) for n, a in parts.items()})
    table.tensor = _channels_first(inputs) if are_images(inputs) else inputs
    table.targets, table.site = targets, given.site
    table.notes += given.notes
    return table


def _whole(origin: str, name: str, values: Values) -> NDArray[Any]:
    if isinstance(values, list):
        raise InputError(f"{origin}: the {name} differ in length. Pad or cut them to one shape.")
    return values


def _typed(array: NDArray[Any]) -> NDArray[Any]:
    """Integers stay integers, and flags stay flags."""
    with np.errstate(over="ignore"):
        kind = {"f": np.float32, "b": np.bool_}.get(array.dtype.kind, np.int64)
        return array.astype(kind, copy=False)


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


def finite_inputs(tables: Sequence[Table], shape: Sequence[int] | None = None) -> NDArray[Any]:
    """Returns float32, int64 or bool. `shape` is not for named inputs."""
    tensors = [table.tensor for table in tables if table.tensor is not None]
    if any(tensor.dtype.names for tensor in tensors):
        rows = RowFormat.of(tensors[0], np.zeros(0))
        pairs = zip(tensors, tables, strict=True)
        inputs = np.concatenate([rows.conformed(own, table.origin) for own, table in pairs])
    else:
        inputs = _typed(joined(tables, shape)) if tables else np.zeros((0, *(shape or ())), "f4")
    is_finite = np.ones(len(inputs), dtype=bool)
    for part in (part for part in parts_of(inputs) if part.dtype.kind == "f"):
        is_finite &= np.isfinite(part).all(axis=tuple(range(1, part.ndim)))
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
        return {INPUTS: np.load(path, allow_pickle=False)}
    except InputError:
        raise
    # NumPy's parser of headers raises many kinds of error on damage.
    except Exception as error:
        raise InputError(
            f"{path} cannot be read as plain arrays ({type(error).__name__}). Save it with "
            "numpy.savez, from arrays of numbers or strings; Python objects are never unpickled."
        ) from error


def _channels_first(images: NDArray[Any]) -> NDArray[Any]:
    if images.ndim == 3:
        return images[:, None]
    is_last = images.shape[3] in (1, 3, 4) and images.shape[1] not in (1, 3)
    return images.transpose(0, 3, 1, 2) if is_last else images


class TensorSource(OwnData):
    """Its rows are arrays. Bytes with a height and a width are images; others stay as they are."""

    features: Features | None = None
    """What a model gets of an image, as for the named sets. `uint8` arrays with a height and a
    width are images; other arrays reach the model unchanged."""

    def suited_to(self, features: Features) -> Self:
        return self.model_copy(update={"features": self.features or features})

    def tensor_inputs(
        self, tables: Sequence[Table], shape: Sequence[int] | None
    ) -> tuple[NDArray[Any], Preprocessing]:
        first = tables[0].tensor if tables else None
        # A party that holds no file can tell images only by the features that they are to get.
        if not (self.features in EDGE_FEATURES if first is None else are_images(first)):
            self.refuse_edge_features()
            inputs = finite_inputs(tables, shape)
            return inputs, Preprocessing(array_shape=list(parts_of(inputs)[0].shape[1:]))
        return self.pictured(joined(tables, shape))

    def pictured(self, images: NDArray[np.uint8]) -> tuple[NDArray[Any], Preprocessing]:
        if images.ndim != 4:
            self.refuse_edge_features()
        pictures = Pictures(shape=list(images.shape[1:]), features=self.features or "pixels")
        return pictures.inputs(images), Preprocessing(pictures=pictures)

    def refuse_edge_features(self) -> None:
        """For rows that are no images."""
        if self.features in EDGE_FEATURES:
            raise InputError(
                f'data.features = "{self.features}" is for images, and these rows are none. Remove '
                "it, or give uint8 pixels of shape [channels, height, width]."
            )


class Arrays(TensorSource):
    """Your own inputs and labels: an .npz file, one for each site, or arrays from Python."""

    alternatives = (*OwnData.alternatives, ("path", "inputs"), ("test_path", "test_inputs"))  # type: ignore[assignment]

    inputs: InMemory | None = None
    """From Python: an array with a row for each example, a list of sequences, a dict of such
    inputs by name, or a torch `Dataset` of tuples or dicts, which also gives the labels."""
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
    shape: Annotated[_Shape, Field(min_length=1)] | dict[str, _Shape] | None = None
    """The shape of one row, with channels first; or a table of each named input's."""
    integers: bool | list[str] | None = None
    """Beside `shape`, where a server sees no file: true if the input is integers, or
    the names of those that are. Otherwise the arrays' types say it."""
    length: Count | dict[str, Count] | None = None
    """Sequences are padded or cut to this many steps. A table sets it for named inputs, and
    under `labels` for the tokens' labels. By default the longest row decides, which a run with
    noise refuses."""
    padding: _Padding | dict[str, _Padding] | None = None
    """What sequences are padded with, or a table by input; by default 0. Labels get -100."""
    label_kind: WideKind | None = None
    """For labels of two axes: `several` labels of yes or no, real `numbers`, or a class for each of
    the `tokens`. By default their values tell, which a run with noise refuses."""
    classes: Annotated[int, Field(ge=2, le=10**7)] | None = None
    """For labels of two axes: the tokens' classes, or how many labels a row has. By default the
    labels tell; a run with noise must state the tokens'."""

    # What the sequences were padded with, once they are read
    _filled: dict[str, int] = PrivateAttr(default_factory=dict)

    def roles(self) -> Roles:
        return self._roles

    @cached_property
    def wide_labels(self) -> WideKind | None:
        if self.label_kind or not self._has_rows or self._sides.training[0].targets is None:
            return self.label_kind
        return guessed_wide_kind(self._sides.training[0], has_claim=self.splitter.estimates)

    def targets_of(self, tables: Sequence[Table]) -> Targets | None:
        if not (kind := self.wide_labels):
            if self.classes or any(table.targets is not None for table in tables):
                raise InputError(
                    "data.classes, and labels of two axes in any file, need such labels in all. "
                    "For one label a row, list the classes in data.columns.label.categories."
                )
            return None
        if tables:
            return checked_targets(tables, kind, self.classes, has_claim=self.splitter.estimates)
        assert self.classes
        width = self._declared.inputs[0].shape[0] if kind == "tokens" else self.classes
        rows = RowFormat(inputs=(), labels=kind, label_shape=(width,))
        return Targets(rows.made_up_labels(0), self.classes)

    def read_sides(self) -> Sides:
        test = self._files(paths_in(self.test_path), test=True)
        if self.test_inputs:
            given = {INPUTS: value_of(self.test_inputs), LABEL: value_of(self.test_labels)}
            test = [{"test": given_rows("data.test_inputs", given)}]
        if self.inputs:
            keys = {INPUTS: "inputs", LABEL: "labels", CLIENT: "client_ids", PERSON: "person_ids"}
            given = {role: value_of(getattr(self, key)) for role, key in keys.items()}
            files = [{"train": given_rows("data.inputs", given)}]
        elif self.path:
            files = self._files(paths_in(self.path), test=False)
        else:
            raise InputError("data.path is missing. Set it to an .npz file, or give data.inputs.")
        training, within = ([f[side] for f in files if side in f] for side in ("train", "test"))
        if not training:
            raise InputError(f"{within[0].origin} holds only test rows. Check data.path.")
        tables = self._tables([*training, *([side_of(file, test=True) for file in test] or within)])
        return Sides(tables[: len(training)], tables[len(training) :])

    def read(self, paths: Sequence[Path], *, test: bool) -> list[Table]:
        return self._tables([side_of(file, test=test) for file in self._files(paths, test=test)])

    def require_declared(self) -> None:
        super().require_declared()
        if not self.shape:
            raise InputError(
                "data.shape is missing, so the sites could differ in it. Set it to the shape of "
                "one row, such as [20], or [3, 32, 32] for colour images."
            )
        if self.wide_labels and not (self.label_kind and self.classes):
            raise InputError(
                "The labels have two axes, and the sites could differ in them. Set both "
                "data.label_kind and data.classes."
            )

    def inputs_of(
        self, tables: Sequence[Table], training: Flags | None
    ) -> tuple[NDArray[Any], Preprocessing]:
        is_named = isinstance(self.shape, dict)
        shape = self._declared.inputs[0].shape if self.shape else None
        inputs, saved = self.tensor_inputs(tables, None if is_named and tables else shape)
        if is_named or (self.shape and self.integers is not None):
            inputs = inputs if tables else self._declared.made_up_inputs(0)
            inputs = self._declared.conformed(inputs, tables[0].origin if tables else "")
        return inputs, saved.model_copy(update={"padding": self._filled or None})

    @property
    def _declared(self) -> RowFormat:
        shapes = self.shape if isinstance(self.shape, dict) else {"": self.shape or []}
        whole = (
            self.integers if isinstance(self.integers, list) else shapes if self.integers else ()
        )
        inputs = [
            InputFormat(name=n or None, shape=tuple(own), type="int64" if n in whole else "float32")
            for n, own in shapes.items()
        ]
        return RowFormat(inputs=tuple(inputs))

    def _tables(self, sides: Sequence[Given]) -> list[Table]:
        if not sides:
            return []
        # Labels that are as long as an input's sequences are its tokens'.
        first, lengths = (
            sides[0].others.get(LABEL),
            {np.shape(own)[1:2] for own in sides[0].inputs.values() if not isinstance(own, list)},
        )
        is_alike = (
            isinstance(first, np.ndarray) and first.dtype.kind == "i" and first.shape[1:] in lengths
        )
        self._filled = pad(
            sides,
            self.length,
            self.padding or 0,
            has_claim=self.splitter.estimates,
            has_token_labels=self.label_kind == "tokens" if self.label_kind else is_alike,
        )
        return list(map(table_of_given, sides))

    @property
    def _has_rows(self) -> bool:
        return bool(self.inputs or (self.path and all(p.exists() for p in paths_in(self.path))))

    @cached_property
    def _roles(self) -> Roles:
        # A party that holds no file goes by the columns that are declared.
        names = (
            {c.name for c in self._sides.training[0].columns} if self._has_rows else self.columns
        )
        client, person = (role if role in (names or ()) else None for role in (CLIENT, PERSON))
        return Roles(LABEL, client, person)

    def _files(self, paths: Sequence[Path], *, test: bool) -> list[dict[str, Given]]:
        notes: list[str] = []
        others = () if test else paths_in(self.test_path)
        files = [file for path in paths for file in files_at(path, (".npz",), notes, others)]
        found = list(map(given_in, files))
        for sides, site in zip(found, site_names(files), strict=True):
            for given in sides.values():
                given.site = site
                given.notes += notes
        return found
