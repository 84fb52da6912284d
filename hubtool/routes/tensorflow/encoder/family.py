"""What a family of encoders states about itself."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

from hubtool.routes.tensorflow.encoder.parts import Head
from hubtool.routes.tensorflow.marks import Marks


@dataclass(frozen=True)
class InTransformers:
    model_type: str
    class_prefix: str
    heads: tuple[Head, ...]
    """Those that it computes rightly."""
    only_activation: str | None = None
    """For a class that ignores the config's activation somewhere."""


@dataclass(frozen=True)
class InBert4torch:
    model: str
    heads: tuple[Head, ...]
    """Those that it computes rightly."""
    renamed: bool = False
    """Whether it expects other tensor names than the release's, so that its config must map them."""


@dataclass(frozen=True, kw_only=True)
class Family:
    name: str
    """As in `--set family=NAME`."""
    title: str
    marks: Marks

    variables: Mapping[str, str]
    """Each part's scope in the checkpoint."""
    modules: Mapping[str, str]
    """Each part's module in the release."""
    heads: tuple[Head, ...]
    left_out: Mapping[str, str] = field(default_factory=dict)
    """By the name of the rule, how the names start of variables that are no part of the model."""

    positions: Literal["learned", "rotary"] = "learned"
    norm: Literal["layer", "rms without weights"] = "layer"
    biases: bool = True
    shares_one_layer: bool = False
    pooler_activation: Literal["tanh", "linear"] = "tanh"
    head_size: int | None = None
    """For a checkpoint with no config, where the authors' code fixes it."""
    may_cut_words: bool = False
    """Whether a vocabulary of whole Chinese words means that jieba cut the text."""
    may_use_sentencepiece: bool = False

    gelu: Mapping[str, Literal["gelu", "gelu_new"]]
    """By `trained_with`: whether a config's "gelu" is the exact one or the tanh form."""
    usual_trainer: str | None = "bert4keras"
    """Taken when nothing says who trained the model. With None, the user is asked."""

    model_types: tuple[str, ...]
    """What a config may give as its `model_type`."""
    transformers: InTransformers | None
    bert4torch: InBert4torch | None
