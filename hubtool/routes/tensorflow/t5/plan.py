"""Plans a converted T5: weights, three configs and a tokenizer."""

import math
from dataclasses import dataclass

from hubtool.cards.facts import CardFacts
from hubtool.common.errors import InputError
from hubtool.common.files import json_bytes
from hubtool.common.progress import log
from hubtool.common.workers import TORCH
from hubtool.models.side_files import BERT4TORCH_CONFIG
from hubtool.models.stock import preload
from hubtool.release.manifest import LoaderRecord
from hubtool.routes.base import ConvertedModel
from hubtool.routes.tensorflow.shipped_code import packaged
from hubtool.routes.tensorflow.source import TfSource
from hubtool.routes.tensorflow.spiece import t5_tokenizer
from hubtool.routes.tensorflow.t5 import table
from hubtool.routes.tensorflow.t5.model import T5Model, identify
from hubtool.routes.tensorflow.t5.verification import T5Reference, t5_runtimes
from hubtool.routes.tensorflow.tokenizer_check import TokenizerKind, preload_jieba
from hubtool.routes.tensorflow.wordpiece import read_vocabulary
from hubtool.runtimes.bert4torch import T5_SETTINGS, t5_padding
from hubtool.tensors.lazy import main_dtype
from hubtool.tensors.ops import scaled

EXACT_MODEL = "modeling_t5_bert4keras.T5Bert4kerasForConditionalGeneration"


@dataclass(frozen=True)
class _Tokenizer:
    kind: TokenizerKind | None
    files: dict[str, bytes]
    token_ids: dict[str, int]
    lowercase: bool = False


def plan_t5(source: TfSource, skipped: dict[str, str]) -> ConvertedModel:
    model = identify(source)
    blocks = {"encoder": model.sizes["num_hidden_layers"], "decoder": model.sizes["num_decoder_layers"]}
    rows = table.rows(blocks, gated=model.gated, tied=model.tied, mt5_names=model.mt5_names)
    tensors = source.mapped(rows, model.sizes)
    dtypes = {name: tensor.dtype for name, tensor in tensors.items()}
    dtype = source.recipe.dtype or main_dtype(tensors).name
    if model.from_bert4keras and not model.tied:  # it scales every head; other libraries scale only a tied one
        tensors["lm_head.weight"] = scaled(tensors["lm_head.weight"], 1 / math.sqrt(model.sizes["hidden_size"]))
    if source.has(table.UNUSED_CROSS_BIAS):
        skipped = skipped | {table.UNUSED_CROSS_BIAS: "cross-attention bias that no loader reads"}

    tokenizer = _tokenizer(source, model)
    if source.is_checked:
        TORCH.submit(preload, "AutoModelForSeq2SeqLM", "T5ForConditionalGeneration")
        if tokenizer.kind == "jieba":
            TORCH.submit(preload_jieba)
    for key, only in {**tokenizer.token_ids, "strip_accents": tokenizer.lowercase}.items():
        source.account_for_one(key, only)
    files = tokenizer.files | {
        "config.json": json_bytes(_transformers_config(model, dtype) | tokenizer.token_ids),
        "generation_config.json": json_bytes(tokenizer.token_ids),
    }
    if model.from_bert4keras:
        files |= packaged(EXACT_MODEL)
    if fits_bert4torch := blocks["encoder"] == blocks["decoder"]:
        files[BERT4TORCH_CONFIG] = json_bytes(_bert4torch_config(model, tokenizer.token_ids))
    else:
        log.warning("bert4torch needs as many decoder layers as encoder layers, so the release has no config for it.")

    values = {
        "variant": model.variant,
        "trained_with": model.trained_with,
        "cross_bias": model.from_bert4keras,
        "tied": model.tied,
        "tokenizer": tokenizer.kind,
        "bert4torch": fits_bert4torch,
        "sample": "今天天气很好，我们一起去北京大学。" if tokenizer.kind == "jieba" else "The weather is fine today.",
    }
    metadata = {"library_name": "transformers", "pipeline_tag": "text-generation", "tags": ["text2text-generation"]}
    return ConvertedModel(
        family="t5",
        tensors=tensors,
        dtypes=dtypes,
        files=files,
        source_tensors=source.checkpoint.variables,
        skipped=skipped,
        card=CardFacts("t5.md.jinja", f"{model.variant} model", metadata, values),
        loader_record=LoaderRecord(
            library="transformers", name="AutoModelForSeq2SeqLM", trust_remote_code=model.from_bert4keras
        ),
        reference=T5Reference(source, model.trained_with, tokenizer.kind, tokenizer.lowercase, tokenizer.token_ids),
        runtimes=t5_runtimes(has_cross_bias=model.from_bert4keras, trusted=source.trust_remote_code),
        inferred={"trained_with": model.trained_with},
    )


def _tokenizer(source: TfSource, model: T5Model) -> _Tokenizer:
    rows = model.sizes["vocab_size"]
    if source.vocab_file:
        vocabulary = read_vocabulary(source, rows)
        ids = _token_ids(*map(vocabulary.id, ("[PAD]", "[CLS]", "[SEP]")))
        return _Tokenizer("jieba", vocabulary.jieba_files(eos_token="[SEP]"), ids, vocabulary.lowercase)
    source.account_for_one("do_lower_case", False)
    if source.recipe.lowercase and not source.is_released:
        raise InputError("For T5, lowercase needs a vocab.txt: a SentencePiece model decides that itself. Remove it.")
    if source.sentencepiece_file:
        return _Tokenizer("sentencepiece", t5_tokenizer(source.sentencepiece_file, rows), _token_ids(0, 0, 1))
    absent = f"There is no vocab.txt or spiece.model beside {source.checkpoint.prefix}"
    if model.from_bert4keras:
        raise InputError(f"{absent}, so the tokens that start and end decoding are unknown. Put it there.")
    log.warning(f"{absent}, so the release has no tokenizer.")
    return _Tokenizer(None, {}, _token_ids(0, 0, 1))


def _token_ids(pad: int, start: int, end: int) -> dict[str, int]:
    return {"pad_token_id": pad, "decoder_start_token_id": start, "eos_token_id": end}


def _transformers_config(model: T5Model, dtype: str) -> dict[str, object]:
    """Returns config.json, built directly because a config that transformers 5 saves loads wrongly in 4."""
    sizes = model.sizes
    return {
        "architectures": ["T5ForConditionalGeneration"],
        "model_type": "t5",
        "is_encoder_decoder": True,
        "vocab_size": sizes["vocab_size"],
        "d_model": sizes["hidden_size"],
        "d_ff": sizes["intermediate_size"],
        "d_kv": sizes["attention_head_size"],
        "num_heads": sizes["num_attention_heads"],
        "num_layers": sizes["num_hidden_layers"],
        "num_decoder_layers": sizes["num_decoder_layers"],
        "relative_attention_num_buckets": sizes["relative_attention_num_buckets"],
        "relative_attention_max_distance": 128,
        "feed_forward_proj": model.feed_forward,
        "dense_act_fn": model.activation,
        "layer_norm_epsilon": 1e-6,
        "dropout_rate": model.dropout,
        "tie_word_embeddings": model.tied,
        "dtype": dtype,
        **({"auto_map": {"AutoModelForSeq2SeqLM": EXACT_MODEL}} if model.from_bert4keras else {}),
    }


def _bert4torch_name(model: T5Model) -> str:
    if not model.gated:
        return "t5.1.0"
    return "mt5.1.1" if model.mt5_names else "t5.1.1"


def _bert4torch_config(model: T5Model, token_ids: dict[str, int]) -> dict[str, object]:
    sizes = {key: size for key, size in model.sizes.items() if key not in ("attention_size", "num_decoder_layers")}
    return {
        **sizes,
        **T5_SETTINGS,
        "model": _bert4torch_name(model),
        "hidden_act": model.activation,
        "logit_scale": model.tied,
        "tie_word_embeddings": model.tied,
        "pad_token_id": t5_padding(token_ids["pad_token_id"], token_ids["decoder_start_token_id"]),
        "hidden_dropout_prob": model.dropout,
        "generation_config": {
            "bos_token_id": token_ids["decoder_start_token_id"],
            "eos_token_id": token_ids["eos_token_id"],
        },
    }
