"""The device on which clients train: the CPU, or one of torch's CUDA devices."""

import re
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from fedpriv.errors import InputError
from fedpriv.settings.validation import show


def check_device(device: str) -> None:
    """Raises InputError unless this process can use the device."""
    if device == "cpu":
        return
    if not (named := re.fullmatch(r"cuda(?::(0|[1-9][0-9]{0,2}))?", device)):
        raise InputError(
            f'engine.device = {show(device)} is unknown. Set it to "cpu", to "cuda", or to one '
            'GPU, such as "cuda:1".'
        )
    if int(named[1] or 0) >= (count := torch.cuda.device_count()):
        why = "" if torch.backends.cuda.is_built() else ", since it was built for the CPU alone"
        raise InputError(
            f"engine.device = {show(device)} cannot be used: torch sees {count} GPUs here{why}. "
            'Set it to "cpu", or run where torch sees that GPU.'
        )


@contextmanager
def full_precision(device: str) -> Iterator[None]:
    """Keeps a GPU to float32 and to repeatable algorithms.

    By default it may multiply with ten bits, and a record's clipped gradient could then pass the
    clip norm by a part in a thousand.
    """
    if device == "cpu":
        yield
        return
    backends = torch.backends
    wanted = [
        (backends.cuda.matmul, "allow_tf32", False),
        (backends.cudnn, "allow_tf32", False),
        (backends.cudnn, "benchmark", False),
        (backends.cudnn, "deterministic", True),
    ]
    before = [(owner, name, getattr(owner, name)) for owner, name, _ in wanted]
    try:
        for switch in wanted:
            setattr(*switch)
        yield
    finally:
        for switch in before:
            setattr(*switch)
