"""Finds the class of transformers that a checkpoint's tensors fill: from its files alone, or else in a worker."""

import importlib
import re
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from hubtool.checkpoints.accounting import advice_to_ignore
from hubtool.checkpoints.wrappers import trainers_rule_for
from hubtool.common.errors import InputError, first_few, summary_of
from hubtool.common.frameworks import transformers
from hubtool.models.layout import Layout, stated_class
from hubtool.models.layout_query import LayoutQuery, layout_from_model
from hubtool.models.meta_model import MetaModel
from hubtool.models.stock import StockClass, read_config
from hubtool.tensors.lazy import Shape

_POOLER = "pooler."
# Older versions of transformers saved these, and today's classes compute them from the config.
_STALE = re.compile(r"(.*\.)?(position_ids|token_type_ids|inv_freq|masked_bias|causal_mask|(attn|attention)\.bias)")
# Heads of pretraining, which a saved model often keeps. No output depends on them.
_PRETRAINING = re.compile(r"(.*\.)?(pooler|cls\.seq_relationship|cls\.predictions|lm_head|mtp)\..*")
_EMBEDDING, _HEAD = "model.embed_tokens.weight", "lm_head.weight"
_IN_A_LAYER = re.compile(r"model\.layers\.(\d+)\.(self_attn\.\w+|mlp\.\w+|\w+_layernorm)\.(weight|bias|inv_freq)")
_EVERY_LAYER_HAS = ("self_attn.o_proj.weight", "mlp.down_proj.weight", "post_attention_layernorm.weight")


@dataclass(frozen=True, kw_only=True)
class ClassSearch:
    label: str
    folder: Path
    """A folder with a config.json of the right model type, and any code."""
    config: dict[str, Any]
    namings: list[dict[str, Shape]]
    is_class_known: bool
    """Whether the config's class is the trained model's own, and not just its base's."""
    trust_remote_code: bool


@dataclass(frozen=True)
class _Fit:
    stock: StockClass
    depth: int
    missing: list[str]
    unused: list[str]
    """Tensors that the class does not use and that no rule leaves out."""
    unexpected: list[str]
    """The unused tensors that are not known to be harmless either."""
    exact: int
    """How many names are the class's own, with no prefix added or taken away."""

    @property
    def faults(self) -> int:
        return len(self.missing) + len(self.unused)


def find_class(search: ClassSearch) -> tuple[int, Layout]:
    """Returns the index of the naming to use, and the layout under that naming."""
    try:
        config = read_config(search.folder, StockClass("AutoModel", search.trust_remote_code), search.config)
    except (ValueError, KeyError, TypeError, OSError) as error:
        raise InputError(
            f"transformers cannot read the config of {search.label}: {summary_of(error, 200)}. Upgrade transformers "
            "or, if the model comes with its own code and you trust it, pass --trust-remote-code."
        ) from None
    fit = _choose(search, config)
    shapes = search.namings[fit.depth]
    question = LayoutQuery(
        folder=search.folder,
        config=search.config,
        candidates=[fit.stock],
        stored=list(shapes),
        trained=set(shapes),
        heights={name: shape[0] for name, shape in shapes.items() if shape},
    )
    layout = layout_from_model(question)
    if misshapen := [
        f"{stored} is {list(shapes[stored])}, not {list(layout.shapes[name])}"
        for name, stored in layout.on_disk.items()
        if shapes[stored] != layout.shapes[name]
    ]:
        raise InputError(
            f"{search.label} does not fit its config: {first_few(misshapen, 3)}. "
            "Pass the model that it was trained from with --base, or the settings that changed with --set config.KEY=."
        )
    return fit.depth, replace(layout, stock=replace(layout.stock, may_lack=fit.stock.may_lack))


def _choose(search: ClassSearch, config: Any) -> _Fit:
    stock = _stated(search)
    stated = _fit(search, config, stock) if stock else None
    if stated and search.is_class_known:
        return _require_fit(search, stated)
    # Weights that only lack the stated class's head are more likely cut short than those of a model without one.
    if stated and stated.exact and not stated.unexpected and not (stated.missing and stated.unused):
        return _require_fit(search, stated)
    fits = [fit for stock in _candidates(search, config) if (fit := _fit(search, config, stock))]
    if not fits:
        raise InputError(f"transformers has no class for {search.label}. Upgrade it, or pass --trust-remote-code.")
    perfect = [fit for fit in fits if not fit.faults]
    perfect = [fit for fit in perfect if fit.exact] or perfect
    perfect = [fit for fit in perfect if _is_usual(fit.stock.name, config)] or perfect
    named = stated_class(search.config)
    if named and stock is None and search.is_class_known:
        nearest = (perfect or [min(fits, key=lambda fit: fit.faults)])[0].stock.name
        raise InputError(
            f"{search.label} was saved by the class {named}, which transformers does not have, so its outputs depend "
            "on code that hubtool does not have. Save it with that code (register_for_auto_class), and pass "
            f"--trust-remote-code. If it computes what a stock class does: --set config.architectures={nearest}"
        )
    if len(perfect) > 1:
        names = [fit.stock.name for fit in perfect]
        raise InputError(
            f"The tensors of {search.label} fit {', '.join(names)} equally well. Name the one that was trained, with "
            "--set config.architectures=CLASS"
        )
    return perfect[0] if perfect else _require_fit(search, min(fits, key=lambda fit: fit.faults))


def _stated(search: ClassSearch) -> StockClass | None:
    name = stated_class(search.config) or ""
    if search.trust_remote_code:
        own = [auto for auto, code in search.config["auto_map"].items() if str(code).endswith(f".{name}")]
        if own:
            return StockClass(max(own, key=len), trust_remote_code=True)
    return StockClass(name) if hasattr(getattr(transformers, name, None), "config_class") else None


def _candidates(search: ClassSearch, config: Any) -> list[StockClass]:
    if search.trust_remote_code:
        autos = {code: auto for auto, code in sorted(search.config["auto_map"].items()) if auto.startswith("AutoModel")}
        if autos:
            return [StockClass(auto, trust_remote_code=True) for auto in autos.values()]
    exported = dir(importlib.import_module("transformers"))
    tables = [getattr(transformers, name) for name in exported if re.fullmatch(r"MODEL_(FOR_\w+_)?MAPPING", name)]
    found = [table[type(config)] for table in tables if type(config) in table]
    names = {each.__name__ for classes in found for each in (classes if isinstance(classes, tuple) else [classes])}
    return [StockClass(name) for name in sorted(names)]


def _is_usual(class_name: str, config: Any) -> bool:
    """Whether this is the usual class among an encoder's classes that have the same tensors."""
    if class_name.endswith(("ForCausalLM", "LMHeadModel")):
        return bool(getattr(config, "is_decoder", True))
    if class_name.endswith("ForMaskedLM"):
        return not getattr(config, "is_decoder", False)
    return not class_name.endswith(("ForMultipleChoice", "Backbone"))


def _fit(search: ClassSearch, config: Any, stock: StockClass) -> _Fit | None:
    try:
        meta_model = MetaModel(config, stock)
    except (ValueError, AttributeError, TypeError, ImportError):  # this config does not suit the class
        return None
    fits = []
    for depth, shapes in enumerate(search.namings):
        unused = [name for name in shapes if meta_model.name_on_load(name)[0] not in meta_model.shapes]
        unused = [name for name in unused if not rule_for(name)]
        unexpected = [name for name in unused if not (_PRETRAINING.fullmatch(name) or meta_model.ignores(name))]
        missing = meta_model.unfilled(shapes, is_untied=search.config.get("tie_word_embeddings") is False)
        lacks_pooler = any(name.startswith(_POOLER) for name in missing)  # a bare encoder is often saved without it
        own = StockClass(stock.name, stock.trust_remote_code, (_POOLER,) if lacks_pooler else ())
        missing = [name for name in missing if not name.startswith(_POOLER)]
        fits.append(_Fit(own, depth, missing, unused, unexpected, len(shapes.keys() & meta_model.shapes.keys())))
    return min(fits, key=lambda fit: (fit.faults, 0 if search.is_class_known else -fit.exact))


def _require_fit(search: ClassSearch, fit: _Fit) -> _Fit:
    if fit.missing:
        also = f", and has {first_few(fit.unexpected, 3)}" if fit.unexpected else ""
        raise InputError(
            f"{search.label} is not a whole {fit.stock.name}: it lacks {first_few(fit.missing, 3)}{also}. If it is "
            "of another class, name that with --set config.architectures=CLASS; or pass its own base with --base."
        )
    if fit.unexpected:
        patterns = [f"*{name.rpartition('.')[0]}.*" if "." in name else f"*{name}" for name in fit.unexpected]
        raise InputError(
            f"{search.label} has {first_few(fit.unexpected)}, which {fit.stock.name} has no place for, so a release "
            f"would not be the model that was trained. To publish the rest without them, pass "
            f"{advice_to_ignore(patterns)}"
        )
    return fit


def rule_for(name: str) -> str | None:
    """Returns the rule that leaves out a tensor that the class does not use, or None."""
    return "a buffer that today's class computes" if _STALE.fullmatch(name) else trainers_rule_for(name)


def plain_decoder_layout(config: dict[str, Any], shapes: dict[str, Shape]) -> Layout | None:
    """Returns the layout of a Llama-style decoder, or None unless the names and the config leave no doubt."""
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
