"""Activation names in a checkpoint's config, in transformers' spelling."""

from hubtool.routes.tensorflow.source import TfSource
from hubtool.runtime.errors import InputError

_SPELLINGS = {"relu": "relu", "gelu": "gelu", "gelu_new": "gelu_new", "swish": "silu", "silu": "silu"}


def known_activation(name: object, source: TfSource) -> str:
    if not isinstance(name, str) or name.lower() not in _SPELLINGS:
        raise InputError(
            f"{source.config_file or source.gin_file or 'The recipe'} names the activation {name!r}. "
            f"hubtool knows {', '.join(_SPELLINGS)}; correct the file if it means one of them."
        )
    return _SPELLINGS[name.lower()]
