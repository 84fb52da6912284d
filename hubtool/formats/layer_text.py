"""Numbers as text, one to a line: exactly what `np.savetxt` writes, or the shortest text that reads back."""

from collections.abc import Iterator
from fractions import Fraction
from functools import cache

import numpy as np

from hubtool.tensors.lazy import Array

# A float32 is m * 2**e with m < 2**24, and `%.18e` prints the 19 digits of m * 2**e * 10**p, rounded. Where the
# factor 2**e * 10**p has at most 40 bits after the point, that product is exact in two 64-bit integers.
_FRACTION_BITS = 40
_LINE = 26  # the previous line's end, a sign, and 24 characters
_CHUNK = 1 << 14


def full_text(values: Array) -> Iterator[bytes | memoryview]:
    """Yields the values as lines in the format `%.18e`."""
    flat = values.reshape(-1)
    if flat.dtype == np.float64:
        return iter([_printed(flat)])
    return (
        _full_text_float32(flat[start : start + _CHUNK].astype(np.float32)) for start in range(0, flat.size, _CHUNK)
    )


def compact_text(values: Array) -> Iterator[bytes | memoryview]:
    flat = values.reshape(-1).astype(np.float32)
    words = flat.astype("S24")
    # Python's float() goes through float64, and that double rounding misreads a very few shortest forms.
    for position in np.flatnonzero((words.astype(np.float64).astype(np.float32) != flat) & np.isfinite(flat)):
        words[position] = b"%.9g" % flat[position]
    text = b"\n".join([*words.tolist(), b""])
    yield text.replace(b".0\n", b"\n").replace(b"e-0", b"e-").replace(b"e+0", b"e").replace(b"e+", b"e")


def _printed(values: Array) -> bytes:
    return b"".join(b"%.18e\n" % value for value in values.tolist())


@cache
def _tables() -> tuple[Array, ...]:
    """Returns lookup tables. A row is twice the exponent field, plus one past the power of ten in that binade."""
    crossing = np.full(256, 1 << 24, np.uint64)
    whole, fraction = np.zeros(512, np.uint64), np.zeros(512, np.uint64)
    suffix, exact = np.full(512, b"e+00", "S4"), np.zeros(512, bool)
    for field in range(1, 255):
        unit = Fraction(2) ** (field - 150)
        power = int(f"{2.0 ** (field - 127):e}".partition("e")[2])
        crossing[field] = min(-(-(Fraction(10) ** (power + 1)) // unit), 1 << 24)
        for past in (0, 1):
            factor = unit * Fraction(10) ** (18 - power - past) * 2**_FRACTION_BITS
            if factor.denominator == 1:
                row = 2 * field + past
                whole[row], fraction[row] = divmod(factor.numerator, 2**_FRACTION_BITS)
                suffix[row], exact[row] = b"e%+03d" % (power + past), True
    # Right-aligned in 8 bytes: the previous line's end, the sign if any, and the first three digits.
    heads = [(b"\n%s%d.%02d" % (sign, *divmod(n, 100))).rjust(8, b"\n") for sign in (b"", b"-") for n in range(1000)]
    quads = np.array([b"%04d" % n for n in range(10_000)]).view(np.uint32)
    return crossing, whole, fraction, suffix.view(np.uint32), exact, np.array(heads).view(np.uint64), quads


def _full_text_float32(values: Array) -> bytes | memoryview:
    crossing, whole, fraction, suffix, exact, heads, quads = _tables()
    bits = values.view(np.uint32).astype(np.int64)
    negative, field = bits >> 31, (bits >> 23) & 0xFF
    mantissa = ((bits & 0x7FFFFF) | 0x800000).view(np.uint64)
    row = 2 * field + (mantissa >= crossing.take(field))
    below = mantissa * fraction.take(row)
    digits = mantissa * whole.take(row) + (below >> _FRACTION_BITS)
    digits += (below & (2**_FRACTION_BITS - 1)) + (digits & 1) > 2 ** (_FRACTION_BITS - 1)  # half to even

    records = np.empty((values.size, 8), np.uint32)
    for column in (5, 4, 3, 2):
        higher = digits // 10_000
        records[:, column] = quads.take((digits - higher * 10_000).view(np.int64))
        digits = higher
    records.view(np.uint64)[:, 0] = heads.take(digits.view(np.int64) + 1000 * negative)
    records[:, 6] = suffix.take(row)
    records[:, 7] = ord("\n")
    # The last 26 bytes before the padding: a sign or a spare line end, 24 characters, and this line's end.
    lines: Array = np.ndarray(values.size, f"V{_LINE}", records.data, 3, (32,))

    if (rare := np.flatnonzero(~exact.take(row) & (values != 0))).size:
        if not np.isfinite(values[rare]).all():  # these print shorter than a line
            return _printed(values)
        printed = [(b"%.18e\n" % value).rjust(_LINE, b"\n") for value in values[rare].tolist()]
        lines[rare] = np.frombuffer(b"".join(printed), lines.dtype)

    # A line with no sign starts one byte early, where its spare line end falls on the previous line's own.
    ends = np.cumsum(negative + (_LINE - 1)) + 1
    text = np.empty(ends[-1], np.uint8)
    np.ndarray(text.size - _LINE + 1, lines.dtype, text.data, 0, (1,))[ends - _LINE] = lines
    return text[1:].data
