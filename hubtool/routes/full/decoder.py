"""The layout of a Llama-like decoder, from its files alone. Asking transformers would take longer than the copy."""

import re
from typing import Any

from hubtool.models.layout import Layout, stated_class
from hubtool.models.stock import StockClass
from hubtool.routes.full.leftovers import rule_for
from hubtool.tensors.lazy import Shape

_EMBEDDING, _HEAD = "model.embed_tokens.weight", "lm_head.weight"
_IN_A_LAYER = re.compile(r"model\.layers\.(\d+)\.(self_attn\.\w+|mlp\.\w+|\w+_layernorm)\.(weight|bias|inv_freq)")
_EVERY_LAYER_HAS = ("self_attn.o_proj.weight", "mlp.down_proj.weight", "post_attention_layernorm.weight")


def plain_decoder(config: dict[str, Any], shapes: dict[str, Shape]) -> Layout | None:
    """None unless the names and the config leave no doubt."""
    class_name, is_tied = stated_class(config) or "", config.get("tie_word_embeddings")
    if class_name.lower() != f"{config.get('model_type')}forcausallm".replace("_", "") or "auto_map" in config:
        return None
    matrix = (config.get("vocab_size"), config.get("hidden_size"))
    if not isinstance(is_tied, bool) or shapes.get(_EMBEDDING) != matrix or "model.norm.weight" not in shapes:
        return None
    if shapes.get(_HEAD, matrix if is_tied else None) != matrix:
        return None
    in_layers = {name: _IN_A_LAYER.fullmatch(name) for name in shapes.keys() - {_EMBEDDING, _HEAD, "model.norm.weight"}}
    layers: dict[int, set[tuple[str, Shape]]] = {}
    for name, match in in_layers.items():
        if match is None:
            return None
        layers.setdefault(int(match[1]), set()).add((f"{match[2]}.{match[3]}", shapes[name]))
    if not layers or sorted(layers) != list(range(len(layers))) or len(layers) != config.get("num_hidden_layers"):
        return None
    if any(parts != layers[0] for parts in layers.values()) or not set(_EVERY_LAYER_HAS) <= dict(layers[0]).keys():
        return None
    used = {name: shape for name, shape in shapes.items() if not rule_for(name)}
    return Layout(
        stock=StockClass(class_name),
        class_name=class_name,
        shapes=used | {_HEAD: shapes[_EMBEDDING]},
        on_disk={name: name for name in used},
        ties=[[_EMBEDDING, _HEAD]] if is_tied else [],
        unused_on_disk=tuple(name for name in shapes if name not in used),
        head=_HEAD,
    )
