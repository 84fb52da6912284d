from fractions import Fraction

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from hubtool import InputError
from hubtool.formats.layer_text import compact_text, full_text
from hubtool.tensors.exact import snap_factors, sum_of_squares
from hubtool.tensors.lazy import from_array
from hubtool.tensors.ops import cast


def factors(rank, seed, spread=0):
    generator = np.random.default_rng(seed)
    sizes = 10.0 ** generator.uniform(-spread, spread, rank)
    left, right = generator.standard_normal((48, rank)) * sizes, generator.standard_normal((rank, 40)) / sizes[:, None]
    return left.astype(np.float32), right.astype(np.float32)


@settings(derandomize=True, deadline=None, max_examples=40, database=None)
@given(rank=st.integers(1, 600), seed=st.integers(0, 999), spread=st.integers(0, 8), aligned=st.booleans())
def test_snapped_product_has_no_rounding_error(rank, seed, spread, aligned):
    left, right = (f.astype(np.float64) for f in factors(rank, seed, spread))
    left, right = snap_factors(np.abs(left), np.abs(left[:40].T)) if aligned else snap_factors(left, right)
    product, order = left @ right, np.random.default_rng(seed).permutation(rank)
    assert np.array_equal(product, left[:, order] @ right[order])
    assert Fraction(product[0, 0]) == sum(Fraction(a) * Fraction(b) for a, b in zip(left[0], right[:, 0], strict=True))


@pytest.mark.parametrize("spread", [0, 6])
@pytest.mark.parametrize("rank", [1, 4, 32, 256, 1024])
def test_snapped_product_is_no_less_accurate_than_float32(rank, spread):
    left, right = factors(rank, 0, spread)
    wide = left.astype(np.float64), right.astype(np.float64)
    reference = np.matmul(*wide)
    error = np.matmul(*snap_factors(*wide)) - reference
    assert np.linalg.norm(error) <= np.linalg.norm(left @ right - reference)
    if not spread:
        lengths = np.outer(np.linalg.norm(wide[0], axis=1), np.linalg.norm(wide[1], axis=0))
        assert (np.abs(error) <= rank**0.5 * 2**-25 * lengths).all()


def test_sum_of_squares_does_not_depend_on_blocks():
    matrix = np.random.default_rng(0).standard_normal((1000, 3))
    in_order = [0.0] * 3
    for row in matrix.tolist():
        in_order = [total + value * value for total, value in zip(in_order, row, strict=True)]
    assert sum_of_squares(matrix[337:], 0, sum_of_squares(matrix[:337], 0)).tolist() == in_order
    assert sum_of_squares(matrix.T.copy(), 1).tolist() == in_order


@pytest.mark.parametrize(
    ("dtype", "fits", "too_large"), [(np.float16, 65519, 65520), (ml_dtypes.bfloat16, 3e38, 3.4e38)]
)
def test_cast_refuses_only_what_overflows(dtype, fits, too_large):
    def stored(*values):
        return cast(from_array(np.float32(values)), np.dtype(dtype), "w").whole().astype(np.float32)

    assert np.isfinite(stored(fits, -np.inf)).tolist() == [True, False]
    with pytest.raises(InputError, match=r"w holds .* overflows"):
        stored(1, -too_large)


def awkward_floats():
    random_bits = np.random.default_rng(0).integers(0, 2**32, 100_000, dtype=np.uint32).view(np.float32)
    powers = np.float32([*(10.0**n for n in range(-45, 39)), *(2.0**n for n in range(-149, 128))])
    near = [np.nextafter(powers, np.float32(limit)) for limit in (0, np.inf)]
    ties = np.arange(1, 4000, dtype=np.float32) * np.float32(2.0**-26)
    return np.concatenate(
        [random_bits[np.isfinite(random_bits)], powers, *near, -powers, ties, np.float32([0, -0.0, 7.038531e-26])]
    )


@pytest.mark.parametrize(
    "values", [awkward_floats(), np.float32([1, np.nan, -np.inf]), np.float16([0.1, -3]), np.float64([1e-5])]
)
def test_full_text_is_what_savetxt_writes(values, tmp_path):
    with (tmp_path / "numpy.txt").open("wb") as file:
        np.savetxt(file, values)
    assert b"".join(full_text(values)) == (tmp_path / "numpy.txt").read_bytes()


def test_compact_text_reads_back_and_is_short():
    values = awkward_floats()
    back = np.float32([float(line) for line in b"".join(compact_text(values)).split()])
    assert np.array_equal(back.view(np.uint32), values.view(np.uint32))
    assert b"".join(compact_text(np.float32([0.1, 3, -1e-5, 1e20]))).split() == [b"0.1", b"3", b"-1e-5", b"1e20"]
