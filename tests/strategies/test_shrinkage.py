import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import fedpriv
from fedpriv.strategies import shrink_stack
from support import reference_cases


@pytest.mark.parametrize("case", reference_cases("tsvd.json"), ids=lambda case: case["name"])
def test_reference_stacks(case):
    stack, expected = np.array(case["w"]), np.array(case["expected"])
    assert shrink_stack(stack, case["tau"]) == pytest.approx(expected, abs=1e-8)
    assert np.array_equal(stack, case["w"])
    single = shrink_stack(torch.tensor(case["w"], requires_grad=True), case["tau"])
    assert single.dtype == torch.float32
    assert single.numpy() == pytest.approx(expected, abs=1e-4)


SHAPES = st.lists(st.integers(1, 7), min_size=1, max_size=4)


@given(shape=SHAPES, threshold=st.floats(0, 12))
def test_any_shape_equals_an_fft_with_an_svd_for_each_slice(shape, threshold):
    stack = np.random.default_rng(0).standard_normal(shape)
    matrices = stack.reshape(shape[0], shape[1] if len(shape) > 2 else 1, -1)
    left, values, right = np.linalg.svd(np.fft.fft(matrices, axis=0), full_matrices=False)
    plain = np.fft.ifft((left * np.maximum(values - threshold, 0)[:, None]) @ right, axis=0)
    assert shrink_stack(stack, threshold) == pytest.approx(plain.real.reshape(shape), abs=1e-8)


@given(shape=SHAPES, threshold=st.floats(0, 12))
def test_the_mean_is_the_mean_shrunk_by_a_kth_of_the_threshold(shape, threshold):
    stack = np.random.default_rng(0).standard_normal(shape)
    shortcut = shrink_stack(stack.mean(axis=0, keepdims=True), threshold / shape[0])
    assert shrink_stack(stack, threshold).mean(axis=0) == pytest.approx(shortcut[0], abs=1e-8)


@pytest.mark.parametrize(
    ("weights", "threshold", "message"),
    [
        (np.ones((2, 2)), -1, "threshold = -1"),
        (np.ones((2, 2)), float("nan"), "threshold = nan"),
        (np.full((2, 2), np.inf), 1, "infinity"),
        (np.ones((0, 2)), 1, r"shape \[0, 2\]"),
        ([[1, 2], [3]], 1, "one shape"),
    ],
)
def test_bad_input_is_refused(weights, threshold, message):
    with pytest.raises(fedpriv.InputError, match=message):
        fedpriv.strategies.shrink_stack(weights, threshold)
