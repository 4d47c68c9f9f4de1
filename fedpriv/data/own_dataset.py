"""Puts a user's encoded rows together as a data set, with the warnings that reading gave."""

import itertools
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from fedpriv.arrays import Flags, Floats, Indices
from fedpriv.data.dataset import Dataset, digest_of
from fedpriv.data.encoders import Encoder
from fedpriv.data.preprocessing import Preprocessing
from fedpriv.data.tables import Table, listed
from fedpriv.data.values import Coded


def dataset_of(
    tables: Sequence[Table],
    inputs: Floats,
    labels: Any,
    label: Encoder,
    preprocessing: Preprocessing,
    clients: Coded | None,
    persons: Indices | None,
) -> Dataset:
    """All its rows are training rows, and it has no digest yet."""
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


def with_left_out(data: Dataset, left_out: Flags) -> Dataset:
    """Marks those rows. They get a label that is valid, and that nothing is trained on."""
    if not left_out.any():
        return data
    labels = data.labels.copy()
    labels[left_out] = 0
    return replace(data, labels=labels, left_out=left_out)


def fingerprinted(data: Dataset) -> Dataset:
    """The digest is of what training sees, so a file that was only saved again keeps it."""
    ids = [ids for ids in (data.owners, data.persons, data.left_out) if ids is not None]
    digest = digest_of(data.inputs.reshape(-1), data.labels, *ids, np.array([data.train_count]))
    return replace(data, sha256=digest)
