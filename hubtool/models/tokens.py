"""Seeded token ids that reach padding, long distances and chosen tokens."""

from collections.abc import Sequence

import numpy as np

from hubtool.tensors.lazy import Array

# T5's last relative-position bucket starts below 128, so this length reaches every one.
PAST_EVERY_BUCKET = 140


def token_batch(seed: int, vocab_size: int, length: int, pad_id: int, reach: Sequence[int] = ()) -> tuple[Array, Array]:
    """Two rows of ids and their mask. The first row is full, and the second is padded on the right."""
    generator = np.random.default_rng(seed)
    ids = generator.integers(0, vocab_size, (2, length), dtype=np.int64)
    mask = np.ones_like(ids)
    mask[1, max(1, length * 2 // 3) :] = 0
    wanted = list(dict.fromkeys([vocab_size - 1, *reach]))[: int(mask.sum()) - 2]
    places = generator.permutation(np.flatnonzero(mask))[: len(wanted)]
    ids.flat[places] = wanted[: len(places)]
    ids[mask == 0] = pad_id
    return ids, mask


def padded_row(seed: int, vocab_size: int, length: int, pad_id: int) -> tuple[Array, Array]:
    """One full row and then a little padding, for inputs so long that a second row would cost too much."""
    ids, mask = token_batch(seed, vocab_size, length, pad_id)
    padding = ((0, 0), (0, 4))
    return np.pad(ids[:1], padding, constant_values=pad_id), np.pad(mask[:1], padding)
