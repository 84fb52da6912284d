"""The architectures that hubtool writes: for each, llama.cpp's name and the ways in which it differs from Llama."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import gguf

from hubtool.common.errors import first_few
from hubtool.formats.gguf.refusal import UnknownToHubtool, Unsupported

Config = Mapping[str, Any]
_QKV = frozenset({"attn_q", "attn_k", "attn_v"})
_TANH_GELU = ("gelu_pytorch_tanh", "gelu_new")


@dataclass(frozen=True, kw_only=True)
class Architecture:
    kind: gguf.MODEL_ARCH
    classes: tuple[str, ...]
    defaults: Config
    """The values that transformers uses for keys that config.json lacks."""
    fixed: Config = field(default_factory=dict)
    """Settings that llama.cpp has built in, so a config must have the same."""
    biased: frozenset[str] = frozenset()
    """The modules whose bias llama.cpp applies."""
    rotates_neighbours: bool = False
    """Whether llama.cpp's RoPE rotates adjacent pairs, where transformers' rotates the two halves of a head."""
    adds_one_to_norms: bool = False
    """Whether transformers multiplies by one plus a norm's weight, where llama.cpp multiplies by the weight."""
    uses_gelu: bool = False
    period: int = 1
    """By default, every so many layers one is of another kind: it has no sliding window, or no RoPE."""
    has_window: bool = False
    """Whether llama.cpp applies the sliding window. If not, the file's context ends where the window does."""
    layers_of_27b: int | None = None
    """Only for Gemma, whose attention scale llama.cpp chooses by counting the layers."""
    query_weight: str = "attn_q"
    """The last weight that the queries pass through, into which any other scale is multiplied."""

    @property
    def name(self) -> str:
        return str(gguf.MODEL_ARCH_NAMES[self.kind])


_DEFAULTS = {"hidden_act": "silu", "rms_norm_eps": 1e-6, "rope_theta": 10_000.0, "tie_word_embeddings": False}
_QWEN = _DEFAULTS | {"max_position_embeddings": 32_768, "use_sliding_window": False, "sliding_window": 4096}
_QWEN_EXPERTS = _QWEN | {"norm_topk_prob": False, "decoder_sparse_step": 1, "mlp_only_layers": []}
_ALL_SPARSE = {"decoder_sparse_step": 1, "mlp_only_layers": []}
_GEMMA = {
    **{"hidden_activation": "gelu_pytorch_tanh", "rms_norm_eps": 1e-6, "tie_word_embeddings": True},
    **{"head_dim": 256, "query_pre_attn_scalar": 256, "sliding_window": 4096, "num_attention_heads": 8},
}
# By `model_type`.
ARCHITECTURES = {
    "llama": Architecture(
        kind=gguf.MODEL_ARCH.LLAMA,
        classes=("LlamaForCausalLM",),
        defaults=_DEFAULTS | {"max_position_embeddings": 2048},
        biased=_QKV | {"attn_output", "ffn_gate", "ffn_up", "ffn_down"},
        rotates_neighbours=True,
    ),
    "mistral": Architecture(
        kind=gguf.MODEL_ARCH.LLAMA,
        classes=("MistralForCausalLM",),
        defaults=_DEFAULTS | {"max_position_embeddings": 131_072, "sliding_window": 4096},
        rotates_neighbours=True,
    ),
    "mixtral": Architecture(
        kind=gguf.MODEL_ARCH.LLAMA,
        classes=("MixtralForCausalLM",),
        defaults=_DEFAULTS
        | {"max_position_embeddings": 131_072, "rms_norm_eps": 1e-5, "rope_theta": 1e6, "num_experts_per_tok": 2},
        rotates_neighbours=True,
    ),
    "smollm3": Architecture(
        kind=gguf.MODEL_ARCH.SMOLLM3,
        classes=("SmolLM3ForCausalLM",),
        defaults=_QWEN | {"rope_theta": 2e6, "tie_word_embeddings": True, "sliding_window": None},
        fixed={"no_rope_layer_interval": 4},
        rotates_neighbours=True,
        period=4,
    ),
    "qwen2": Architecture(kind=gguf.MODEL_ARCH.QWEN2, classes=("Qwen2ForCausalLM",), defaults=_QWEN, biased=_QKV),
    "qwen3": Architecture(
        kind=gguf.MODEL_ARCH.QWEN3, classes=("Qwen3ForCausalLM",), defaults=_QWEN | {"head_dim": 128}
    ),
    "qwen2_moe": Architecture(
        kind=gguf.MODEL_ARCH.QWEN2MOE,
        classes=("Qwen2MoeForCausalLM",),
        defaults=_QWEN_EXPERTS | {"num_experts_per_tok": 4},
        fixed=_ALL_SPARSE | {"norm_topk_prob": False},
        biased=_QKV,
    ),
    "qwen3_moe": Architecture(
        kind=gguf.MODEL_ARCH.QWEN3MOE,
        classes=("Qwen3MoeForCausalLM",),
        defaults=_QWEN_EXPERTS | {"num_experts_per_tok": 8},
        fixed=_ALL_SPARSE | {"norm_topk_prob": True},
    ),
    "phi3": Architecture(
        kind=gguf.MODEL_ARCH.PHI3,
        classes=("Phi3ForCausalLM",),
        defaults=_DEFAULTS
        | {"max_position_embeddings": 4096, "rms_norm_eps": 1e-5, "original_max_position_embeddings": 4096},
    ),
    "gemma2": Architecture(
        kind=gguf.MODEL_ARCH.GEMMA2,
        classes=("Gemma2ForCausalLM",),
        defaults=_GEMMA
        | {
            "max_position_embeddings": 8192,
            "rope_theta": 1e4,
            "attn_logit_softcapping": 50.0,
            "final_logit_softcapping": 30.0,
        },
        adds_one_to_norms=True,
        uses_gelu=True,
        period=2,
        has_window=True,
        layers_of_27b=46,
    ),
    "gemma3_text": Architecture(
        kind=gguf.MODEL_ARCH.GEMMA3,
        classes=("Gemma3ForCausalLM", "Gemma3ForConditionalGeneration"),
        defaults=_GEMMA | {"max_position_embeddings": 131_072, "rope_theta": 1e6},
        fixed={"use_bidirectional_attention": False},
        adds_one_to_norms=True,
        uses_gelu=True,
        period=6,
        has_window=True,
        layers_of_27b=62,
        query_weight="attn_q_norm",
    ),
}


@dataclass(frozen=True)
class Decoder:
    """A language model's architecture and settings."""

    architecture: Architecture
    config: Config
    """With the defaults filled in."""

    @property
    def layers(self) -> int:
        return int(self.config["num_hidden_layers"])

    @property
    def period(self) -> int:
        """Every so many layers, one is of another kind."""
        kinds = self.config.get("layer_types") or ()
        if not self.architecture.has_window:
            return self.architecture.period
        stated = kinds.index("full_attention") + 1 if "full_attention" in kinds else None
        return int(stated or self.config.get("sliding_window_pattern") or self.architecture.period)

    @property
    def head_size(self) -> int:
        return int(self.config.get("head_dim") or self.config["hidden_size"] // self.config["num_attention_heads"])

    @property
    def window(self) -> int | None:
        window = self.config.get("sliding_window") if self.config.get("use_sliding_window", True) else None
        return window if window and window < self.config["max_position_embeddings"] else None

    @property
    def context_length(self) -> int:
        """The longest text on which llama.cpp computes what transformers does."""
        return (None if self.architecture.has_window else self.window) or int(self.config["max_position_embeddings"])

    def attention_divisor(self, layers: int) -> float:
        """Returns the number by whose root llama.cpp divides attention scores, in a model of so many layers."""
        is_27b = layers == self.architecture.layers_of_27b
        return float(self.config["hidden_size"] // self.config["num_attention_heads"] if is_27b else self.head_size)

    @property
    def query_scale(self) -> float:
        stated = self.config.get("query_pre_attn_scalar") if self.architecture.layers_of_27b else None
        return math.sqrt(self.attention_divisor(self.layers) / stated) if stated else 1.0


def decoder_of(stated: Config) -> Decoder:
    """Returns the model that a config describes. Raises if llama.cpp would compute something else."""
    has_vision = stated.get("model_type") == "gemma3"
    text = {**stated.get("text_config", {}), "model_type": "gemma3_text"} if has_vision else stated
    if (architecture := ARCHITECTURES.get(str(text.get("model_type")))) is None:
        raise UnknownToHubtool(f"its model_type is {stated.get('model_type')!r}")
    config = {**architecture.defaults, **text}
    if has_vision:  # transformers runs this class without the cap
        config |= {"final_logit_softcapping": None, "tie_word_embeddings": stated.get("tie_word_embeddings", True)}
    if (classes := stated.get("architectures")) and not set(classes) <= set(architecture.classes):
        raise Unsupported(f"it is a {first_few(classes)}, and not a {architecture.classes[0]}")
    if config.get("auto_map"):
        raise Unsupported("it comes with code of its own")
    activation = config["hidden_activation" if architecture.uses_gelu else "hidden_act"]
    if activation not in (_TANH_GELU if architecture.uses_gelu else ("silu", "swish")):
        raise Unsupported(f"its activation is {activation!r}, which llama.cpp's {architecture.name} does not use")
    for key, value in architecture.fixed.items():
        if config.get(key) not in (None, value):
            raise Unsupported(f"its {key} is {config[key]!r}, where llama.cpp has {value!r} built in")
    if uncapped := [key for key in architecture.defaults if key.endswith("softcapping") and not config[key]]:
        raise Unsupported(f"it has no {uncapped[0]}, which llama.cpp always applies")
    # Verification runs only the first layers, so it would not notice a pattern that changes later.
    decoder = Decoder(architecture, config)
    usual = [(layer + 1) % decoder.period != 0 for layer in range(config["num_hidden_layers"])]
    sliding = [kind == "sliding_attention" for kind in config.get("layer_types") or ()]
    pattern = sliding if architecture.has_window else list(map(bool, config.get("no_rope_layers") or ()))
    if pattern and pattern[: len(usual)] != usual:
        raise Unsupported(f"its layers do not repeat every {decoder.period}, as llama.cpp's {architecture.name} does")
    return decoder
