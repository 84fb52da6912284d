"""In a worker: FP8 and MXFP4 values as the libraries that load them give them."""

import numpy as np

from hubtool.common.frameworks import torch
from hubtool.tensors.lazy import Array


def fp8_in_transformers(codes: Array, scales: Array) -> Array:
    from transformers.integrations.finegrained_fp8 import Fp8Dequantize

    stored = {"weight": _as_float8(codes), "weight_scale_inv": torch.tensor(scales)}
    return np.asarray(Fp8Dequantize(None).convert(stored)["weight"])


def fp8_in_compressed_tensors(codes: Array, scales: Array) -> Array:
    from compressed_tensors.quantization import QuantizationArgs, dequantize

    block = [size // count for size, count in zip(codes.shape, scales.shape, strict=True)]
    scheme = QuantizationArgs(num_bits=8, type="float", strategy="block", block_structure=block)
    return np.asarray(dequantize(_as_float8(codes), torch.tensor(scales), args=scheme, dtype=torch.float32))


def mxfp4_in_transformers(codes: Array, scales: Array) -> Array:
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    one_expert = torch.tensor(codes[None]), torch.tensor(scales[None])
    return np.asarray(convert_moe_packed_tensors(*one_expert, dtype=torch.float32)[0])


def _as_float8(codes: Array) -> object:
    return torch.tensor(codes.view(np.uint8)).view(getattr(torch, codes.dtype.name))
