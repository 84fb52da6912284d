"""The plan of a BERT release: weights, two configs and a tokenizer."""

from hubtool.release.card import CardFacts
from hubtool.release.manifest import LoaderRecord
from hubtool.routes.base import Plan
from hubtool.routes.tensorflow.activations import known_activation
from hubtool.routes.tensorflow.bert import table
from hubtool.routes.tensorflow.bert.proof import BertLoader, BertTruth
from hubtool.routes.tensorflow.source import TfSource
from hubtool.routes.tensorflow.tokenizer_check import ExpectedIds
from hubtool.routes.tensorflow.wordpiece import read_vocabulary
from hubtool.runtime.errors import InputError
from hubtool.runtime.files import json_bytes
from hubtool.tensors.lazy import main_dtype

# Relatives of BERT that keep its variable names and compute something else.
_OTHER_ARCHITECTURES = ("use_relative_position", "pre_ln", "use_pre_layer_norm", "rotary_value")


def plan_bert(source: TfSource, skipped: dict[str, str]) -> Plan:
    sizes = _sizes(source)
    names = source.checkpoint.variables
    scopes = (table.POOLER, table.MASKED_LM, table.NEXT_SENTENCE)
    parts = {scope for scope in scopes if any(name.startswith(scope) for name in names)}
    pooler, masked_lm, next_sentence = (scope in parts for scope in scopes)
    tensors = source.mapped(table.rows(sizes["num_hidden_layers"], parts), sizes | {"two": 2})
    if source.vocab_file is None:
        raise InputError(f"There is no vocab.txt beside {source.checkpoint.prefix}. Put the model's vocabulary there.")
    vocabulary = read_vocabulary(source.vocab_file, sizes["vocab_size"], source.recipe.lowercase)

    shared = sizes | {
        "hidden_act": known_activation(source.config.get("hidden_act", "gelu"), source),
        "layer_norm_eps": source.setting("layer_norm_eps", 1e-12),
        "hidden_dropout_prob": source.setting("hidden_dropout_prob", 0.1),
        "attention_probs_dropout_prob": source.setting("attention_probs_dropout_prob", 0.1),
        "initializer_range": source.setting("initializer_range", 0.02),
        "pad_token_id": vocabulary.id("[PAD]"),
        "tie_word_embeddings": True,
    }
    architecture = {
        (True, True): "BertForPreTraining",
        (True, False): "BertForMaskedLM",
        (False, True): "BertForNextSentencePrediction",
        (False, False): "BertModel",
    }[masked_lm, next_sentence]
    dtype = source.recipe.dtype or main_dtype(tensors).name
    files = {
        "config.json": json_bytes(shared | {"architectures": [architecture], "model_type": "bert", "dtype": dtype}),
        "bert4torch_config.json": json_bytes(
            shared | {"model": "bert", "segment_vocab_size": sizes["type_vocab_size"]}
        ),
        "tokenizer.json": vocabulary.tokenizer_json(),
        **vocabulary.files(
            tokenizer_class="PreTrainedTokenizerFast",  # BertTokenizer would rebuild it with a shorter longest word
            model_input_names=["input_ids", "token_type_ids", "attention_mask"],
            model_max_length=sizes["max_position_embeddings"],
        ),
    }

    auto_class = "AutoModelForMaskedLM" if masked_lm else "AutoModel"
    values = {
        "layers": sizes["num_hidden_layers"],
        "positions": sizes["max_position_embeddings"],
        "lowercase": vocabulary.lowercase,
        "auto_class": auto_class,
        "mlm": masked_lm,
        "pooler": pooler,
    }
    metadata = {"library_name": "transformers", "pipeline_tag": "fill-mask" if masked_lm else "feature-extraction"}
    return Plan(
        family="bert",
        tensors=tensors,
        dtypes={name: tensor.dtype for name, tensor in tensors.items()},
        files=files,
        source_tensors=names,
        skipped=skipped,
        card=CardFacts("bert.md.jinja", "BERT model", metadata, values),
        loader_record=LoaderRecord(library="transformers", name=auto_class),
        truth=BertTruth(source, ExpectedIds(tokens=vocabulary.tokens)),
        loaders=(BertLoader(trusted=source.trust_remote_code),),
        inferred={"lowercase": vocabulary.lowercase},
    )


def _sizes(source: TfSource) -> dict[str, int]:
    if switched := [key for key in _OTHER_ARCHITECTURES if source.config.get(key)]:
        raise InputError(
            f"{source.config_file} sets {switched[0]}, so this is not Google's BERT. hubtool cannot convert it."
        )
    if source.recipe.trained_with:
        raise InputError("trained_with applies to T5 only: BERT is the same in every library. Remove it.")
    sizes = {
        size: source.matrix_shape(f"bert/embeddings/{kind}_embeddings")[0] for kind, size in table.EMBEDDINGS.items()
    }
    wide, hidden = source.matrix_shape("bert/encoder/layer_0/output/dense/kernel")
    heads = int(source.setting("num_attention_heads", source.recipe.shapes.get("num_attention_heads", 0)))
    if heads <= 0 or hidden % heads:
        raise InputError(
            f"The tensors of {source.checkpoint.prefix} do not show its number of attention heads, which must divide "
            f"{hidden}. Put its own bert_config.json beside it, or pass --set shapes.num_attention_heads=N."
        )
    sizes |= {
        "hidden_size": hidden,
        "intermediate_size": wide,
        "num_attention_heads": heads,
        "num_hidden_layers": source.count("bert/encoder/layer_"),
    }
    source.agree(sizes, {})
    return sizes
