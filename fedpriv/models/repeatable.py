"""Sets torch's global state for a while, so that a result follows from the seed alone."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache

import torch
from threadpoolctl import ThreadpoolController

from fedpriv.randomness import Stream


@contextmanager
def seeded_torch(stream: Stream) -> Iterator[None]:
    """Seeds torch's global generator, which initialisers and dropout read, then restores it."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(stream.below(2**63))
        yield


@cache
def _thread_pools() -> ThreadpoolController:
    # Finding the loaded libraries takes longer than a chunk of clients does.
    return ThreadpoolController()


@contextmanager
def single_thread() -> Iterator[None]:
    """Puts torch and NumPy on one thread, with gradients on, whatever the caller had set.

    Results depend on the number of threads, and small kernels run slower on several.
    """
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        with torch.enable_grad(), _thread_pools().limit(limits=1, user_api="blas"):
            yield
    finally:
        torch.set_num_threads(threads)
