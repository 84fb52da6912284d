"""Turns a merged model back into the adapter itself, for a release that names its base."""

import json
import re
from dataclasses import replace
from pathlib import Path
from typing import Any

from hubtool.common.errors import InputError, first_few
from hubtool.common.files import json_bytes, read_json
from hubtool.common.privacy import without_private_values
from hubtool.models import sentences
from hubtool.models.settings import overlaid, placed_in_config, text_part
from hubtool.models.side_files import sets_tokenizer
from hubtool.recipes.schema import Source
from hubtool.recipes.sources import OpenedSource
from hubtool.release.manifest import LoaderRecord
from hubtool.routes.adapter.in_peft.reference import UnmergedReference
from hubtool.routes.adapter.in_peft.runtime import PeftRuntime
from hubtool.routes.adapter.in_peft.unmerged import as_peft_saves
from hubtool.routes.adapter.saved.config import CONFIG_NAME
from hubtool.routes.adapter.saved.quantization import BaseQuantization
from hubtool.routes.adapter.saved.sources import Sources
from hubtool.routes.adapter.stored_formats import BITSANDBYTES
from hubtool.routes.base import ConvertedModel

# The release has no config.json, so these cannot differ from the base's, or the snippet deals with them.
_NOT_PASSED = re.compile(
    r"architectures|vocab_size|tie_word_embeddings|scale_decoder_outputs|.*dtype|.*_version|(bos|eos)_token_id"
)
# From vLLM 0.36's checks of an adapter.
_VLLM_INITIALISATIONS = ("true", "false", "gaussian", "eva", "orthogonal", "mica", "lora_ga")
_VLLM_RANKS = (1, 8, 16, 32, 64, 128, 256, 320, 512)
_VLLM_DEFAULT_RANK = 16


def require_public_base(base: OpenedSource, quantization: BaseQuantization) -> None:
    if not base.source.hub:
        raise InputError(
            f"The base {base.tree.label} is only on this disk, so nobody else could load the adapter. Give its Hub id "
            "with --base NAMESPACE/NAME, after publishing it if need be. Or remove adapter from --format, to publish "
            "only the merged model."
        )
    if quantization.merges_into_original:
        raise InputError(
            "--format adapter merges nothing. To keep --merge-into, remove adapter from --format. Otherwise say how "
            "the base was loaded with --base-quantization, and leave out --merge-into."
        )


def adapter_config_naming(path: Path, base: Source) -> bytes:
    """Returns the adapter's config with its base's Hub id and commit, in place of wherever it was loaded from."""
    config = without_private_values(read_json(path))
    return json_bytes(config | {"base_model_name_or_path": base.hub, "revision": base.revision}, sort_keys=False)


def as_adapter(
    merged: ConvertedModel, sources: Sources, base: Source, quantization: BaseQuantization
) -> ConvertedModel:
    """Returns the unmerged adapter. Planning the merge has checked it, and made its small files."""
    reference = merged.reference
    assert isinstance(reference, UnmergedReference)
    trained = reference.trained
    if trained.beside or sentences.MODULES in merged.files:
        what = first_few(sources.side_weights) or "sentence-transformers' modules"
        raise InputError(f"peft would not load {what} with the adapter. Remove adapter from --format, to merge it.")
    quantized = sources.trained_base.quantized
    is_by_bitsandbytes = not quantization.stored or quantization.stored is BITSANDBYTES
    if is_by_bitsandbytes and any(".experts." in name for name in quantized):
        raise InputError(
            "Training quantized the base's experts, as Unsloth and transformers 4 do, and today's transformers cannot "
            "load it that way. Remove adapter from --format, to merge it."
        )
    config = json.loads(merged.files["config.json"])
    pad = {"pad_token_id": config["pad_token_id"]} if "pad_token_id" in config else {}
    settings = _changes(trained.model.config | pad, sources.base_config)
    vocab_size = text_part(config).get("vocab_size") if trained.is_resized else None
    as_loaded = overlaid(sources.base_config, settings) | {"architectures": config["architectures"]}
    if vocab_size:
        as_loaded = overlaid(as_loaded, placed_in_config({"vocab_size": vocab_size}, as_loaded))
    # With no files of its own, the base takes no padding token from the tokenizer that the snippet does not give it.
    stated = trained.model.recipe.model_copy(update={"config": {"pad_token_id": None}})
    runtime = PeftRuntime(
        trained.model.stock, base=replace(trained, model=replace(trained.model, config=as_loaded, recipe=stated))
    )

    tensors = as_peft_saves(sources.raw_adapter)
    files = {
        name: content
        for name, content in merged.files.items()
        if name != "config.json" and not name.startswith(("modeling", "configuration"))
    }
    used = {source for tensor in tensors.values() for source in tensor.sources}
    values = {
        "base_id": base.hub,
        "base_revision": base.revision,
        "loading": _loading_arguments(settings, sources, quantization),
        "vocab_size": vocab_size,
        "has_tokenizer": sets_tokenizer(files),
        "names_tokenizer": b'"tokenizer_class"' in files.get("tokenizer_config.json", b""),
        "has_generation_config": "generation_config.json" in files,
        "in_vllm": _in_vllm(
            sources,
            has_other_config=bool(settings.keys() - {"pad_token_id", "id2label", "label2id"}),
            is_resized=bool(vocab_size),
        ),
    }
    card = replace(
        merged.card,
        template="adapter.md.jinja",
        metadata=merged.card.metadata
        | {"library_name": "peft", "base_model": base.hub, "base_model_relation": "adapter"},
        values=merged.card.values | values,
        table={name: row for name, row in merged.card.table.items() if name != "Loads in"},
    )
    return replace(
        merged,
        tensors=tensors,
        dtypes={name: tensor.dtype for name, tensor in tensors.items()},
        files=files | {CONFIG_NAME: adapter_config_naming(sources.own_files[CONFIG_NAME], base)},
        source_tensors=list(sources.raw_adapter),
        skipped={name: "peft's second copy of a saved module" for name in sources.raw_adapter if name not in used},
        card=card,
        loader_record=LoaderRecord(
            library="peft", name="PeftModel", trust_remote_code=trained.model.stock.trust_remote_code
        ),
        reference=replace(reference, rescaled_head=None) if reference.rescaled_head else reference,
        runtimes=(runtime,),
        before_merge={},
        unmerge=None,
        reproducible=True,
    )


def _changes(trained: dict[str, Any], base: dict[str, Any]) -> dict[str, Any]:
    """Returns the settings that the base must be given on loading."""
    changes: dict[str, Any] = {}
    for key, value in trained.items():
        if key == "text_config" and isinstance(base.get(key), dict):
            changes |= {key: inner} if (inner := _changes(value, base[key])) else {}
        elif (
            value != base.get(key) and not _NOT_PASSED.fullmatch(key) and value != without_private_values(base).get(key)
        ):
            changes[key] = value
    return changes


def _loading_arguments(settings: dict[str, Any], sources: Sources, quantization: BaseQuantization) -> list[str]:
    """Returns `from_pretrained`'s further arguments, as Python."""
    plain = {key: value for key, value in settings.items() if key.isidentifier() and key != "id2label"}
    if labels := settings.get("id2label"):
        plain |= {"id2label": {int(index): label for index, label in labels.items()}, "ignore_mismatched_sizes": True}
    arguments = [f"{key}={value!r}" for key, value in plain.items()]
    if quantization.stored and quantization.stored.loading:
        return [*arguments, f"quantization_config=transformers.{quantization.stored.loading}"]
    if not quantization.kind:
        return arguments
    kind, _, double = quantization.kind.partition("-")
    dtype = (quantization.noted and quantization.noted.dtype) or sources.usual_dtype.name
    in_4_bits = {
        "load_in_4bit": True,
        "bnb_4bit_quant_type": kind,
        "bnb_4bit_use_double_quant": bool(double),
        "bnb_4bit_compute_dtype": dtype,
    }
    options: dict[str, object] = {"load_in_8bit": True} if kind == "int8" else dict(in_4_bits)
    kept = [
        name.removesuffix(".weight")
        for name, tensor in sources.base.items()
        if len(tensor.shape) == 2 and name not in sources.trained_base.quantized
    ]
    if quantization.noted and any(re.search(r"\.\d+\.", name) for name in kept):
        options["llm_int8_skip_modules"] = sorted({*kept, "lm_head"})
    stated = ", ".join(f"{key}={value!r}" for key, value in options.items())
    return [
        *arguments,
        f"dtype={dtype!r}",
        'device_map="auto"',
        f"quantization_config=transformers.BitsAndBytesConfig({stated})",
    ]


def _in_vllm(sources: Sources, *, has_other_config: bool, is_resized: bool) -> str:
    """Returns the card's sentence on serving the adapter with vLLM, or "" if none of its rules applies."""
    config, adapter = sources.config, sources.adapter
    rank = max([config.r, *(rank for rank in config.rank_pattern.values() if isinstance(rank, int))])
    obstacles = {
        f"it is {config.peft_type}, not LoRA": config.peft_type != "LORA",
        "it uses DoRA": config.use_dora,
        "it trains biases": config.lora_bias or config.bias not in (None, "none"),
        "it trains whole modules": set(config.modules_to_save or ()) - {"classifier", "score", "pre_classifier"},
        "it trains or adds tokens": adapter.tokens or is_resized,
        "its initialisation changed the base": str(config.init_lora_weights).lower() not in _VLLM_INITIALISATIONS,
        "it replicates layers": "layer_replication" in config.switched_on(),
        f"its rank is over {_VLLM_RANKS[-1]}": rank > _VLLM_RANKS[-1],
    }
    if reasons := [reason for reason, applies in obstacles.items() if applies]:
        return f"vLLM cannot serve this adapter, because {' and '.join(reasons)}. Merge it for that."
    needs = (
        [f"`--max-lora-rank {min(size for size in _VLLM_RANKS if size >= rank)}`"] if rank > _VLLM_DEFAULT_RANK else []
    )
    needs += ["the settings that the snippet gives the base"] if has_other_config else []
    return f"vLLM needs {' and '.join(needs)} for this adapter. The checks did not run it." if needs else ""
