"""A PEFT model's two parts: the adapter, which a run stores, and the frozen base."""

import hashlib
import json
import os
import sys
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn


def is_adapter(module: nn.Module) -> bool:
    """Tells whether it is a `PeftModel` with a single adapter."""
    # Whoever has made one has imported the library, which takes seconds.
    peft = sys.modules.get("peft")
    return bool(peft and isinstance(module, peft.PeftModel) and len(module.peft_config) == 1)


def adapter_tensors(module: Any) -> dict[str, Tensor]:
    """Returns them by PEFT's names, with any weight of the base that is trained too.

    They share the module's memory, so writing to them loads an adapter.
    """
    from peft import get_peft_model_state_dict

    # Left to decide about the embeddings, the library would ask the hub.
    tensors: dict[str, Tensor] = get_peft_model_state_dict(
        module, adapter_name=module.active_adapter, save_embedding_layers=False
    )
    held = {tensor.data_ptr() for tensor in tensors.values()}
    trained = ((name, own) for name, own in module.named_parameters() if own.requires_grad)
    return tensors | {name: own.detach() for name, own in trained if own.data_ptr() not in held}


def base_digest(module: nn.Module) -> str:
    """Returns a digest of the weights that the adapter lacks, in which no name has a say."""
    seen, weights = {tensor.data_ptr() for tensor in adapter_tensors(module).values()}, []
    for name, weight in module.named_parameters():
        # PEFT keeps the random first values of a head that it trains, and never uses them.
        if weight.data_ptr() not in seen and ".original_module." not in name:
            weights.append(weight)
    return hashlib.sha256(b"".join(sorted(_digests(weights)))).hexdigest()


def _digests(tensors: Iterable[Tensor]) -> Iterable[bytes]:
    for tensor in tensors:
        octets = tensor.detach().cpu().reshape(-1).contiguous().view(torch.uint8)
        yield hashlib.sha256(octets.numpy().data).digest()


def adapter_config(module: Any) -> dict[str, Any]:
    """Returns the content of PEFT's adapter_config.json. It names no folder of this machine."""
    config = module.peft_config[module.active_adapter].to_dict() | {"inference_mode": True}
    base = config.get("base_model_name_or_path")
    if not base or os.path.isabs(base) or os.path.lexists(base):  # noqa: PTH117
        config["base_model_name_or_path"] = None
    # A set's order differs from one process to the next.
    return json.loads(json.dumps(config, default=sorted, sort_keys=True))
