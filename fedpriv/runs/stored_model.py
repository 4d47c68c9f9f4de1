"""A model as a safetensors file, and back."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from safetensors import SafetensorError
from safetensors import numpy as safetensors_numpy
from safetensors import torch as safetensors_torch
from torch import nn

from fedpriv.data.row_format import RowFormat
from fedpriv.errors import InputError
from fedpriv.experiment.sections import read_model_table
from fedpriv.models.building import build_network, without_head
from fedpriv.randomness import Randomness
from fedpriv.runs import folder as files


def model_bytes(module: nn.Module) -> bytes:
    # Copies, because the format refuses tensors that share memory, as tied weights do.
    return safetensors_torch.save(
        {name: tensor.contiguous().clone() for name, tensor in module.state_dict().items()}
    )


def read_model(
    folder: Path, experiment: Mapping[str, Any], summary: Mapping[str, Any]
) -> nn.Module:
    """Builds the run's model again, which imports a user's own, and gives it the stored weights."""
    model, data = read_model_table(experiment["model"], Path.cwd()), summary["data"]
    network = build_network(
        model.plugin,
        model.name,
        input_shape=tuple(data["input_shape"]),
        classes=data["classes"],
        randomness=Randomness(experiment["seed"]),
        rows=RowFormat.stored(data),
    )
    if summary["model"].get("shared") == "body":
        network = without_head(
            network, model.name, tuple(data["input_shape"]), RowFormat.stored(data)
        )
    path = folder / (files.CHECKPOINT if summary["status"] == "incomplete" else files.MODEL)
    try:
        if path.name == files.CHECKPOINT:
            return network.module(safetensors_numpy.load_file(path)["weights"])
        module = network.module()
        module.load_state_dict(safetensors_torch.load(path.read_bytes()))
    except (OSError, SafetensorError, RuntimeError, KeyError) as error:
        raise InputError(
            f'{path} does not hold weights for model.name = "{model.name}": {error}. '
            "Restore the file, or the model's code, as it was for the run."
        ) from error
    return module
