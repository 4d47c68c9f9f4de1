"""Keeps torch to float32 and to repeatable algorithms, whatever the program has asked of it."""

import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

# The switches are the process's, so the first thread in sets them and the last one out resets them.
_LOCK = threading.Lock()
_UNDO = ExitStack()
_users = 0


@contextmanager
def full_precision(device: str) -> Iterator[None]:
    """Goes around a kernel's arithmetic.

    A GPU may multiply with ten bits by default, and a CPU with seven if it is allowed to. A
    record's clipped gradient could then pass the clip norm by a part in a thousand, or more.
    """
    global _users
    try:
        with _LOCK:
            _users += 1
            if _users == 1 or device != "cpu":
                _switch(on_gpu=device != "cpu")
        yield
    finally:
        with _LOCK:
            _users -= 1
            if not _users:
                _UNDO.close()


def _switch(*, on_gpu: bool) -> None:
    backends: Any = torch.backends
    if on_gpu:
        _set(backends.cudnn, "benchmark", False)
        _set(backends.cudnn, "deterministic", True)
    # Torch 2.9 brought these. Once a program has set one, the older switches raise or do nothing.
    if hasattr(backends, "fp32_precision"):
        layers = backends.cudnn if on_gpu else backends.mkldnn
        for owner in ((backends.cuda if on_gpu else layers).matmul, layers.conv, layers.rnn):
            if (before := owner.fp32_precision) not in ("ieee", "none"):
                _UNDO.callback(_put_back, owner, before)
                owner.fp32_precision = "ieee"
        return
    if (before := torch.get_float32_matmul_precision()) != "highest":
        _UNDO.callback(torch.set_float32_matmul_precision, before)
        torch.set_float32_matmul_precision("highest")
    if on_gpu:
        _set(backends.cudnn, "allow_tf32", False)


def _set(owner: Any, name: str, value: bool) -> None:
    if (before := getattr(owner, name)) != value:
        _UNDO.callback(setattr, owner, name, before)
        setattr(owner, name, value)


def _put_back(owner: Any, precision: str) -> None:
    """A precision that came from a wider switch must go on following it."""
    owner.fp32_precision = "none"
    if owner.fp32_precision != precision:
        owner.fp32_precision = precision
