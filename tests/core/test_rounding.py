"""Rounding to bfloat16 by the quick way. The oracle is ml_dtypes' cast of the exact float32 values."""

from fractions import Fraction

import ml_dtypes
import numpy as np
import pytest

from hubtool.gate.stored import Compared
from hubtool.routes.adapter.merging.arithmetic import merged
from hubtool.routes.adapter.merging.methods import Update
from hubtool.runtime.errors import InputError
from hubtool.tensors.bfloat16 import estimate_to_bfloat16
from hubtool.tensors.exact import snap_factors
from hubtool.tensors.lazy import Estimate, from_array
from hubtool.tensors.ops import cast, largest_magnitude

BFLOAT16 = np.dtype(ml_dtypes.bfloat16)
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


def with_lower_halves(*lower):
    """Each bfloat16 value, with each of these lower halves."""
    return ((np.arange(1 << 16, dtype=np.uint32)[:, None] << 16) | np.array(lower, np.uint32)).view(np.float32)


def assert_same_bits(actual, expected):
    np.testing.assert_array_equal(actual.view(np.uint16), expected.astype(BFLOAT16).view(np.uint16))


@pytest.mark.parametrize("error", [2.0**-120, 2.0**-30, 1e-12, 1e-9, 1e-6, 1e-3])
@pytest.mark.parametrize("direction", [-1, 1])
def test_an_estimate_at_the_limit_of_its_error_rounds_as_the_exact_value(error, direction):
    starts = with_lower_halves(0, 1, 0x4000, 0x7F00, *range(0x7FFC, 0x8005), 0x8100, 0xC000, 0xFFFF).astype(np.float64)
    starts = starts[np.isfinite(starts).all(axis=1)]
    half_step = np.abs(np.spacing(starts.astype(np.float32))) * 0.499
    for before_rounding in (starts + half_step, starts - half_step, starts - direction * error / 2):
        exact = (before_rounding + direction * error).astype(np.float32)
        estimate = Estimate(before_rounding.astype(np.float32), error, exact.take)
        assert_same_bits(estimate_to_bfloat16(estimate), exact)


def merge_case(rank, factor_size, *, cancels=False, seed=0):
    generator = np.random.default_rng(seed)
    weight = generator.normal(0, 0.02, (400, 700)).astype(BFLOAT16)
    weight[5:9], weight[9] = 0, -0.0
    up, down = (generator.normal(0, factor_size, shape).astype(np.float32) for shape in ((400, rank), (rank, 700)))
    up[7:12] = 0
    if cancels:  # as a PiSSA adapter does once it is converted to a LoRA
        up, down = np.hstack([up, -up * np.float32(1.001)]), np.vstack([down, down])
    tensor = merged(from_array(weight), Update(from_array(up), from_array(down), 1.75), transposed=False)
    left, right = snap_factors(up.astype(np.float64), down.astype(np.float64) * 1.75)
    return tensor, left, right, (left @ right + weight.astype(np.float64)).astype(np.float32) + np.float32(0)


@pytest.mark.parametrize("cancels", [False, True])
@pytest.mark.parametrize("factor_size", [1e-25, 1e-4, 3e-3, 0.3])
@pytest.mark.parametrize("rank", [1, 16, 128])
def test_a_merge_has_the_bits_of_the_exact_product(rank, factor_size, cancels):
    tensor, _, _, exact = merge_case(rank, factor_size, cancels=cancels)
    assert_same_bits(cast(tensor, BFLOAT16, "weight").whole(), exact)


@pytest.mark.parametrize(("dtype", "weight", "factor"), [(np.float32, 3.4e38, 1.0), (BFLOAT16, 3.389e38, 1e18)])
def test_an_estimated_merge_that_overflows_is_refused(dtype, weight, factor):
    up, down = (from_array(np.full(shape, factor, np.float32)) for shape in ((8, 1), (1, 8)))
    tensor = merged(from_array(np.full((8, 8), weight, dtype)), Update(up, down, 1.0), transposed=False)
    assert tensor.origin.estimate(0, 8).error > 0
    with pytest.raises(InputError, match="overflows bfloat16"):
        cast(tensor, BFLOAT16, "weight").whole()


@pytest.mark.parametrize("factor_size", [3e-3, 0.3])
def test_weights_that_are_not_finite_get_the_bits_of_the_exact_sum(factor_size):
    generator = np.random.default_rng(0)
    weight = generator.normal(0, 0.02, (300, 256)).astype(BFLOAT16)
    weight.view(np.uint16)[1] = np.r_[0x7F80:0x8000, 0xFF80:0x10000]
    up, down = (from_array(generator.normal(0, factor_size, shape)) for shape in ((300, 4), (4, 256)))
    tensor = merged(from_array(weight), Update(up, down, 1.0), transposed=False)
    assert_same_bits(cast(tensor, BFLOAT16, "weight").whole(), tensor.whole())


def test_a_usual_merge_is_estimated_within_its_bound():
    tensor, left, right, exact = merge_case(16, 3e-3)
    estimate = tensor.origin.estimate(0, 400)
    assert estimate.error > 0 and not np.array_equal(estimate.values, exact)
    for column in range(700):  # row 5 of the weight is zero, so it holds the product alone
        product = sum(Fraction(a) * Fraction(b) for a, b in zip(left[5], right[:, column], strict=True))
        assert abs(Fraction(float(estimate.values[5, column])) - product) <= estimate.error


@pytest.mark.parametrize("spoil", [None, 1, -1, 0x8000])
def test_the_gate_finds_one_value_that_is_one_step_off(spoil):
    tensor, _, _, exact = merge_case(16, 3e-3)
    stored = exact.astype(BFLOAT16)
    if spoil:
        stored.view(np.uint16)[300, np.abs(exact[300]).argmax()] += np.uint16(spoil % (1 << 16))
    assert Compared(from_array(stored), tensor, None).finish().faults == ({"not rounded"} if spoil else set())


def test_a_fault_in_the_exact_sums_reaches_the_model_that_is_run(monkeypatch):
    tensor, _, _, exact = merge_case(16, 3e-3)
    monkeypatch.setattr("hubtool.tensors.low_rank._sum", lambda change, *_: np.ones(change.shape, np.float32))
    stored = cast(tensor, BFLOAT16, "weight").whole()
    run_on = Compared(from_array(stored), tensor, None).planned_while_comparing().whole()
    assert (stored == 1).any() and not (exact == 1).any() and np.array_equal(run_on == 1, stored == 1)


def test_the_gate_does_not_take_zero_for_a_rounded_nan():
    planned, stored = np.array([[0x7FFFFFFF]], np.uint32).view(np.float32), np.array([[-0.0]], BFLOAT16)
    assert Compared(from_array(stored), from_array(planned), None).finish().faults


@pytest.mark.parametrize("dtype", [BFLOAT16, np.float16])
@pytest.mark.parametrize("values", [[1, -3], [3, -1], [-1, -3], [1, 3], [0, -np.inf], [-np.nan, 5], [-5, np.nan]])
def test_largest_magnitude_of_16_bit_values(values, dtype):
    np.testing.assert_equal(largest_magnitude(np.array(values, dtype)), np.abs(values).max())
