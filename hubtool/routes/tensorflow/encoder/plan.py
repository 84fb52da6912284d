"""Plans a converted encoder: weights, a config for each library that computes it correctly, and a tokenizer."""

import math

import numpy as np

from hubtool.cards.facts import CardFacts
from hubtool.common import extras
from hubtool.common.errors import InputError
from hubtool.common.files import json_bytes
from hubtool.release.manifest import LoaderRecord
from hubtool.routes.base import VERIFY_NONE_ADVICE, ConvertedModel
from hubtool.routes.tensorflow.encoder import configs
from hubtool.routes.tensorflow.encoder.configs import LibraryConfig
from hubtool.routes.tensorflow.encoder.family import Family, rows
from hubtool.routes.tensorflow.encoder.heads import are_named, tasks_for
from hubtool.routes.tensorflow.encoder.model import Encoder, identify
from hubtool.routes.tensorflow.encoder.parts import ANSWER_SPAN, POOLER
from hubtool.routes.tensorflow.encoder.runtimes import bert4torch_runtime, transformers_runtimes
from hubtool.routes.tensorflow.encoder.verification import EncoderReference, Tokenizer, choose_tokenizer
from hubtool.routes.tensorflow.source import TfSource
from hubtool.runtimes import bert4torch
from hubtool.tensors.lazy import LazyTensor, from_array, main_dtype
from hubtool.verification.base import Runtime

_ROTARY_TABLE = "roformer.encoder.embed_positions.weight"


def plan_encoder(source: TfSource, family: Family, skipped: dict[str, str]) -> ConvertedModel:
    encoder = identify(source, family)
    sizes = encoder.sizes
    tensors = source.mapped(rows(family, family.modules, sizes, encoder.heads), sizes | {"one": 1, "two": 2})
    tokenizer = choose_tokenizer(source, encoder)
    settings = configs.shared_settings(source, encoder, tokenizer.pad_id)
    in_transformers = configs.in_transformers(encoder, settings, source.recipe.dtype or main_dtype(tensors).name)
    in_bert4torch = configs.in_bert4torch(encoder, settings)

    files, record = dict(tokenizer.files), LoaderRecord(library="bert4torch", name="build_transformer_model")
    if in_transformers:
        files["config.json"] = json_bytes(in_transformers.config)
        record = LoaderRecord(library="transformers", name=tasks_for(in_transformers.heads)[0].auto_class)
        if family.positions == "rotary":
            tensors[_ROTARY_TABLE] = sines_and_cosines(sizes)
    if in_bert4torch:
        files[bert4torch.CONFIG] = json_bytes(in_bert4torch.config)

    inferred: dict[str, object] = {"lowercase": tokenizer.lowercase}
    if encoder.trained_with:
        inferred["trained_with"] = encoder.trained_with
    if family.may_cut_words:
        inferred["cut_words"] = tokenizer.kind == "jieba"
    return ConvertedModel(
        family=family.name,
        tensors=tensors,
        dtypes={name: tensor.dtype for name, tensor in tensors.items()},
        files=files,
        source_tensors=source.checkpoint.variables,
        skipped=_left_out(source, encoder) | skipped,
        card=_card(source, encoder, tokenizer, in_transformers, in_bert4torch),
        loader_record=record,
        reference=EncoderReference(
            source=source,
            family=family.name,
            trained_with=encoder.trained_with,
            tokenizer=tokenizer,
            labels=encoder.labels if are_named(encoder.labels) else None,
            sizes=sizes,
            has_transformers_config=in_transformers is not None,
        ),
        runtimes=_runtimes(source, encoder, in_transformers, in_bert4torch),
        inferred=inferred,
    )


def _left_out(source: TfSource, encoder: Encoder) -> dict[str, str]:
    rules = dict(encoder.family.left_out)
    if ANSWER_SPAN in encoder.heads and POOLER not in encoder.heads:
        rules["a pooler that run_squad never uses"] = encoder.family.variables["pooler"]
    names = source.checkpoint.variables
    return {name: rule for rule, start in rules.items() for name in names if name.startswith(start)}


def _runtimes(
    source: TfSource, encoder: Encoder, in_transformers: LibraryConfig | None, in_bert4torch: LibraryConfig | None
) -> tuple[Runtime, ...]:
    """Returns the runtimes. bert4torch holds the whole model, so it runs only for what transformers cannot give."""
    trusted, given = source.trust_remote_code, in_transformers.heads if in_transformers else []
    runtimes = transformers_runtimes(encoder.family, given, trusted=trusted) if in_transformers else []
    if in_bert4torch and (not in_transformers or given != encoder.heads):
        if source.is_checked:
            extras.require("tf", ("bert4torch", "httpx"), "Verifying this release", VERIFY_NONE_ADVICE)
        given = [*given, *in_bert4torch.heads]
        runtimes.append(
            bert4torch_runtime(encoder, in_bert4torch.heads, is_the_only_runtime=not runtimes, trusted=trusted)
        )
    if lost := [head.output for head in encoder.heads if head not in given]:
        raise InputError(
            f"With this config, no stock loader computes the {lost[0]} of {encoder.family.title} correctly. "
            "Remove that head's variables from the checkpoint to release the rest."
        )
    return tuple(runtimes)


def _card(
    source: TfSource,
    encoder: Encoder,
    tokenizer: Tokenizer,
    transformers: LibraryConfig | None,
    in_bert4torch: LibraryConfig | None,
) -> CardFacts:
    family, stock = encoder.family, encoder.family.transformers
    task = tasks_for(transformers.heads if transformers else [])[0]
    is_gelu_assumed = (
        encoder.trained_with == family.usual_trainer and source.recipe.trained_with != family.usual_trainer
    )
    values = {
        "family": family.title,
        "layers": encoder.sizes["num_hidden_layers"],
        "shares_one_layer": family.shares_one_layer,
        "positions": encoder.sizes["max_position_embeddings"],
        "tokenizer": tokenizer.kind,
        "lowercase": tokenizer.lowercase,
        "assumed_gelu": is_gelu_assumed,
        "heads": [head.output for head in encoder.heads],
        "classes": len(encoder.labels or ()),
        "named_labels": are_named(encoder.labels),
        "auto_class": task.auto_class,
        "stands_in": stock.class_prefix if stock and stock.model_type not in family.model_types else None,
        "makes_up_pooler": bool(stock and POOLER in stock.heads and POOLER not in encoder.heads),
        "transformers": [head.output for head in transformers.heads] if transformers else None,
        "bert4torch": [head.output for head in in_bert4torch.heads] if in_bert4torch else None,
        "bert4torch_options": configs.bert4torch_options(encoder, in_bert4torch.heads if in_bert4torch else []),
    }
    metadata = {"library_name": "transformers" if transformers else "bert4torch", "pipeline_tag": task.pipeline_tag}
    return CardFacts("bert.md.jinja", f"{family.title} model", metadata, values)


def sines_and_cosines(sizes: dict[str, int]) -> LazyTensor:
    """Returns the rotary position table. It uses `math`, because numpy's sine depends on the CPU."""
    positions, head_size = sizes["max_position_embeddings"], sizes["attention_head_size"]
    speeds = [10000 ** (-pair / head_size) for pair in range(0, head_size, 2)]
    table = [[wave(at * speed) for wave in (math.sin, math.cos) for speed in speeds] for at in range(positions)]
    return from_array(np.array(table, np.float32))
