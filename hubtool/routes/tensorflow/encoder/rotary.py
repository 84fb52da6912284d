"""The table of angles that transformers' RoFormer stores as a weight, and warns of when it is missing."""

import math

import numpy as np

from hubtool.tensors.lazy import LazyTensor, from_array

TABLE = "roformer.encoder.embed_positions.weight"


def sines_and_cosines(sizes: dict[str, int]) -> LazyTensor:
    """With `math`, because numpy picks its sine by the CPU."""
    positions, head_size = sizes["max_position_embeddings"], sizes["attention_head_size"]
    speeds = [10000 ** (-pair / head_size) for pair in range(0, head_size, 2)]
    table = [[wave(at * speed) for wave in (math.sin, math.cos) for speed in speeds] for at in range(positions)]
    return from_array(np.array(table, np.float32))
