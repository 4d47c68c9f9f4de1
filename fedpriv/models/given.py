"""A model that is handed over as an object, with the weights that it has."""

import copy
import hashlib

import torch
from pydantic import PrivateAttr
from torch import nn

from fedpriv.errors import InputError
from fedpriv.models.networks import Model
from fedpriv.settings.plugins import OBJECT_PREFIX


class GivenModel(Model):
    """Every run trains a copy, so the caller's module stays as it was."""

    _module: nn.Module = PrivateAttr()

    def build(self, input_shape: tuple[int, ...], classes: int) -> nn.Module:
        return copy.deepcopy(self._module)


def given_model(module: nn.Module) -> tuple[str, GivenModel]:
    """Returns the model and a name, whose digest tells a resumed run if the module has changed."""
    digest = hashlib.sha256(repr(module).encode())
    for tensor in (*module.parameters(), *module.buffers()):
        if not nn.parameter.is_lazy(tensor):
            octets = tensor.detach().cpu().reshape(-1).contiguous().view(torch.uint8)
            digest.update(octets.numpy().data)
            digest.update(bytes([tensor.requires_grad]))
    model = GivenModel()
    model._module = module
    return f"{OBJECT_PREFIX}{type(module).__name__}-{digest.hexdigest()[:12]}", model


def refuse_stored_object(name: str) -> None:
    if name.startswith(OBJECT_PREFIX):
        raise InputError(
            f'model.name = "{name}" stands for a module that was given from Python, and a run '
            "folder holds no code. Give that module again; for the trained weights, use "
            'module.load_state_dict(safetensors.torch.load_file("model.safetensors")).'
        )
