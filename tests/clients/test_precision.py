"""The guard against products with fewer bits, under each of torch's ways to ask for them."""

import threading

import pytest
import torch
from torch import backends

from fedpriv.clients.training.precision import full_precision

HAS_NEW_SWITCHES = hasattr(backends, "fp32_precision")
needs_new_switches = pytest.mark.skipif(not HAS_NEW_SWITCHES, reason="needs torch 2.9")


def owners(device):
    if device == "cpu":
        return [backends.mkldnn.matmul, backends.mkldnn.conv, backends.mkldnn.rnn]
    return [backends.cuda.matmul, backends.cudnn.conv, backends.cudnn.rnn]


def precisions(device):
    return [owner.fp32_precision for owner in owners(device)]


@pytest.fixture(autouse=True)
def _switches_are_put_back():
    every = [backends, *owners("cpu"), *owners("cuda")] if HAS_NEW_SWITCHES else []
    before = [owner.fp32_precision for owner in every]
    yield
    torch.set_float32_matmul_precision("highest")
    for owner, precision in zip(every, before, strict=True):
        owner.fp32_precision = precision


@needs_new_switches
@pytest.mark.parametrize("device", ["cpu", "cuda"])
@pytest.mark.parametrize(
    "ask",
    [
        lambda _: torch.set_float32_matmul_precision("medium"),
        lambda _: setattr(backends, "fp32_precision", "tf32"),
        lambda device: setattr(owners(device)[0], "fp32_precision", "tf32"),
        lambda device: setattr(owners(device)[1], "fp32_precision", "tf32"),
    ],
    ids=["old", "all", "products", "convolutions"],
)
def test_whatever_the_program_asked_for_is_off_within_and_back_after(device, ask):
    ask(device)
    before = precisions(device)
    assert {"tf32", "bf16"} & set(before)
    with full_precision(device):
        assert set(precisions(device)) <= {"ieee", "none"}
        assert backends.cudnn.deterministic == (device == "cuda")
    assert precisions(device) == before
    assert not backends.cudnn.deterministic


@needs_new_switches
def test_the_widest_switch_still_works_afterwards():
    backends.fp32_precision, backends.cuda.matmul.fp32_precision = "tf32", "none"
    with full_precision("cuda"):
        pass
    backends.fp32_precision = "ieee"
    assert backends.cuda.matmul.fp32_precision == "ieee"


def test_an_older_torchs_switches_are_set_and_put_back(monkeypatch):
    older = type("backends", (), {"cudnn": backends.cudnn})
    torch.set_float32_matmul_precision("high")
    monkeypatch.setattr(torch, "backends", older)
    with full_precision("cuda"):
        assert not (backends.cudnn.allow_tf32 or backends.cuda.matmul.allow_tf32)
    assert backends.cudnn.allow_tf32 and backends.cuda.matmul.allow_tf32


def test_a_thread_that_leaves_does_not_end_the_guard_of_another():
    left, right = torch.rand(2, 256, 256, generator=torch.Generator().manual_seed(0))
    exact, is_in, may_leave = left @ right, threading.Event(), threading.Event()

    def first_in():
        with full_precision("cpu"):
            is_in.set()
            may_leave.wait()

    torch.set_float32_matmul_precision("medium")
    (thread := threading.Thread(target=first_in)).start()
    is_in.wait()
    with full_precision("cpu"):
        may_leave.set()
        thread.join()
        assert torch.equal(left @ right, exact)
        assert not HAS_NEW_SWITCHES or precisions("cpu")[0] == "ieee"
