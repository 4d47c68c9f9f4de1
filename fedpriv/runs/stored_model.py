"""A model as a safetensors file, and back. Of a PEFT model, only the adapter is stored."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors import numpy as safetensors_numpy
from safetensors import torch as safetensors_torch
from torch import nn

from fedpriv.data.row_format import RowFormat
from fedpriv.errors import InputError
from fedpriv.experiment.sections import read_model_table
from fedpriv.models.adapters import adapter_config, adapter_tensors, base_digest, is_adapter
from fedpriv.models.building import build_network, without_head
from fedpriv.randomness import Randomness
from fedpriv.runs import folder as files


class OtherBaseError(InputError):
    """The model's code gives another frozen base than the stored adapter was trained on."""


def model_bytes(module: nn.Module) -> bytes:
    if not is_adapter(module):
        return _saved(module.state_dict())
    about = {"config": adapter_config(module), "base_sha256": base_digest(module)}
    # One key, because the library writes several in any order.
    return _saved(adapter_tensors(module), {files.ADAPTER_NOTE: json.dumps(about)})


def weight_bytes(module: nn.Module) -> bytes:
    """Returns bytes that follow from all its weights, and not from the version of PEFT."""
    if not is_adapter(module):
        return model_bytes(module)
    return _saved(adapter_tensors(module)) + base_digest(module).encode()


def _saved(tensors: Mapping[str, torch.Tensor], notes: dict[str, str] | None = None) -> bytes:
    # Copies, because the format refuses tensors that share memory, as tied weights do.
    copies = {name: tensor.contiguous().clone() for name, tensor in tensors.items()}
    return safetensors_torch.save(copies, metadata=notes)


def read_model(
    folder: Path, experiment: Mapping[str, Any], summary: Mapping[str, Any]
) -> nn.Module:
    """Builds the run's model again, which imports a user's own, and gives it the stored weights."""
    model, data = read_model_table(experiment["model"], Path.cwd()), summary["data"]
    shape, rows = tuple(data["input_shape"]), RowFormat.stored(data)
    network = build_network(
        model.plugin,
        model.name,
        input_shape=shape,
        classes=data["classes"],
        randomness=Randomness(experiment["seed"]),
        rows=rows,
    )
    if summary["model"].get("shared") == "body":
        network = without_head(network, model.name, shape, rows)
    path = folder / (files.CHECKPOINT if summary["status"] == "incomplete" else files.MODEL)
    try:
        if path.name == files.CHECKPOINT:
            return network.module(safetensors_numpy.load_file(path)["weights"])
        module, content = network.module(), path.read_bytes()
        tensors, adapter = safetensors_torch.load(content), files.adapter_in(content)
        if adapter is None:
            module.load_state_dict(tensors)
            return module
        _load_adapter(module, tensors)
    except (OSError, SafetensorError, RuntimeError, KeyError) as error:
        raise InputError(
            f'{path} does not hold weights for model.name = "{model.name}": {error}. '
            "Restore the file, or the model's code, as it was for the run."
        ) from error
    if base_digest(module) != adapter.get("base_sha256"):
        raise OtherBaseError(
            f'{path} holds an adapter, and model.name = "{model.name}" gives other frozen weights '
            "than it was trained on. Load the same base, in the same revision and precision."
        )
    return module


@torch.no_grad()
def _load_adapter(module: nn.Module, stored: Mapping[str, torch.Tensor]) -> None:
    """PEFT's own loader would pass over tensors that are missing or left over."""
    own = adapter_tensors(module) if is_adapter(module) else {}
    if {n: tensor.shape for n, tensor in own.items()} != {n: t.shape for n, t in stored.items()}:
        raise RuntimeError("it holds an adapter, and that is no PEFT model with the same one")
    for name, tensor in own.items():
        tensor.copy_(stored[name])
