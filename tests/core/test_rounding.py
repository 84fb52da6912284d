"""Rounding without bias. The oracles are numpy's and ml_dtypes' own types, and the mean of many roundings."""

import ml_dtypes
import numpy as np
import pytest

from hubtool.common.errors import InputError
from hubtool.routes.adapter.merging.arithmetic import merged
from hubtool.routes.adapter.merging.methods import Update
from hubtool.tensors.lazy import from_array
from hubtool.tensors.ops import cast, largest_magnitude, rounding_without_bias
from hubtool.verification.stored import Compared

BFLOAT16, FLOAT16 = np.dtype(ml_dtypes.bfloat16), np.dtype(np.float16)
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")
both_types = pytest.mark.parametrize("dtype", [BFLOAT16, FLOAT16], ids=str)


def rounded(values, dtype, name="weight"):
    return cast(rounding_without_bias(from_array(np.asarray(values, np.float32)), name), dtype, name)


def every_value(dtype):
    return np.arange(1 << 16, dtype=np.uint16).view(dtype)


@both_types
def test_values_on_the_grid_stay_as_they_are(dtype):
    values = every_value(dtype)
    numbers = values[~np.isnan(values.astype(np.float32))]
    np.testing.assert_array_equal(rounded(numbers, dtype).whole().view(np.uint16), numbers.view(np.uint16))


@both_types
def test_every_nan_stays_nan(dtype):
    nans = np.array([0x7F800001, 0x7FC00000, 0x7FFFFFFF, 0xFF800001, 0xFFFFFFFF], np.uint32).view(np.float32)
    assert np.isnan(rounded(np.tile(nans, 1000), dtype).whole().astype(np.float32)).all()


@both_types
@pytest.mark.parametrize("start", [0.0, 3e-6, 6.1e-5, 0.02, 0.999, -0.02, -3e-6])
@pytest.mark.parametrize("share", [0.002, 0.3, 0.9])
def test_a_value_goes_to_a_neighbour_as_often_as_it_is_near_it(dtype, start, share):
    below = np.array([start], dtype)
    neighbours = np.concatenate([below, (below.view(np.uint16) + 1).view(dtype)]).astype(np.float64)
    result = rounded(np.full(200_000, neighbours @ [1 - share, share]), dtype).whole().astype(np.float64)
    assert set(result) == set(neighbours)
    assert np.mean(result == neighbours[1]) == pytest.approx(share, abs=5e-4)


@both_types
def test_the_noise_follows_from_the_name_and_the_position_alone(dtype):
    values = np.random.default_rng(0).normal(0, 0.02, (500, 700))
    tensor = rounded(values, dtype)
    in_parts = np.concatenate([tensor.read_rows(start, stop) for start, stop in ((0, 1), (1, 333), (333, 500))])
    assert in_parts.tobytes() == tensor.whole().tobytes() != rounded(values, dtype, "other").whole().tobytes()


@both_types
def test_a_tensor_that_no_adapter_changed_rounds_to_nearest(dtype):
    values = np.random.default_rng(0).normal(0, 0.02, (50, 70)).astype(np.float32)
    assert cast(from_array(values), dtype, "weight").whole().tobytes() == values.astype(dtype).tobytes()


@pytest.mark.parametrize(("dtype", "value"), [(BFLOAT16, 3.4e38), (FLOAT16, 7e4)])
def test_a_merge_that_overflows_is_refused(dtype, value):
    with pytest.raises(InputError, match=f"overflows {dtype}"):
        rounded(np.full(100, value), dtype).whole()


def faint_merge():
    """Returns a merge that changes weights by about a tenth of a step, and its base."""
    generator = np.random.default_rng(0)
    base = from_array(generator.normal(0, 0.02, (400, 700)).astype(BFLOAT16))
    up, down = (from_array(generator.normal(0, 1.5e-3, shape).astype(np.float32)) for shape in ((400, 16), (16, 700)))
    return rounding_without_bias(merged(base, Update(up, down, 1.0), transposed=False), "weight"), base


def faults_of(stored, merge, base):
    return Compared(from_array(stored), merge, base).finish().faults


def test_any_fair_rounding_of_a_merge_is_accepted():
    merge, base = faint_merge()
    exact = merge.whole()
    noise = np.random.default_rng(1).integers(0, 1 << 16, exact.shape, np.uint32)
    another_tools = ((exact.view(np.uint32) + noise) >> 16).astype(np.uint16).view(BFLOAT16)
    for stored in (cast(merge, BFLOAT16, "weight").whole(), another_tools, exact.astype(BFLOAT16)):
        assert not faults_of(stored, merge, base)


@pytest.mark.parametrize("scale", [0, 0.8, 1.2])
def test_a_wrong_scale_is_found_though_each_value_is_within_a_step(scale):
    merge, base = faint_merge()
    before, change = base.whole().astype(np.float32), merge.whole() - base.whole().astype(np.float32)
    is_small = np.abs(change) < np.abs(before) / 1024
    wrong = rounded(np.where(is_small, before + scale * change, merge.whole()), BFLOAT16).whole()
    assert faults_of(wrong, merge, base) == {"not rounded"}


@pytest.mark.parametrize("spoil", [2, -2, 0x8000])
def test_one_value_that_is_two_steps_off_is_found(spoil):
    merge, base = faint_merge()
    stored = cast(merge, BFLOAT16, "weight").whole()
    stored.view(np.uint16)[300, np.abs(stored[300]).argmax()] += np.uint16(spoil % (1 << 16))
    assert faults_of(stored, merge, base) == {"not rounded"}


def test_zero_is_not_taken_for_a_rounded_nan():
    planned, stored = np.array([[0x7FFFFFFF]], np.uint32).view(np.float32), np.array([[-0.0]], BFLOAT16)
    assert faults_of(stored, rounding_without_bias(from_array(planned), "weight"), None)


@both_types
@pytest.mark.parametrize("values", [[1, -3], [3, -1], [-1, -3], [1, 3], [0, -np.inf], [-np.nan, 5], [-5, np.nan]])
def test_largest_magnitude_of_16_bit_values(values, dtype):
    np.testing.assert_equal(largest_magnitude(np.array(values, dtype)), np.abs(values).max())
