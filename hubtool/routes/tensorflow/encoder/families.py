"""BERT and its relatives."""

from dataclasses import replace

from hubtool.routes.tensorflow.encoder.family import Family, InBert4torch, InTransformers
from hubtool.routes.tensorflow.encoder.parts import (
    ANSWER_SPAN,
    BARE_MASKED_LM,
    CLASSIFIER,
    DISCRIMINATOR,
    MASKED_LM,
    NEXT_SENTENCE,
    POOLER,
    google_variables,
    transformers_modules,
    within,
)
from hubtool.routes.tensorflow.marks import Marks

_PRETRAINING = (POOLER, MASKED_LM, NEXT_SENTENCE)
_EVERY_TASK = (*_PRETRAINING, CLASSIFIER, ANSWER_SPAN)

_LAYERS, _SHARED_LAYER = "bert/encoder/layer_0/", "bert/encoder/transformer/group_0/inner_group_0/"
_POSITIONS, _NORM = "bert/embeddings/position_embeddings", "bert/embeddings/LayerNorm/"
_PROJECTION, _POOLER = "bert/encoder/embedding_hidden_mapping_in/", "bert/pooler/"

BERT = Family(
    name="bert",
    title="BERT",
    marks=Marks(has=(_LAYERS, _POSITIONS), lacks=(_PROJECTION,)),
    variables=google_variables("bert"),
    modules=transformers_modules("bert"),
    heads=_EVERY_TASK,
    gelu={"bert4keras": "gelu", "google": "gelu_new"},
    model_types=("bert",),
    transformers=InTransformers("bert", "Bert", _EVERY_TASK),
    bert4torch=InBert4torch("bert", _PRETRAINING),
)

ALBERT = Family(
    name="albert",
    title="ALBERT",
    marks=Marks(has=(_SHARED_LAYER,)),
    variables=google_variables("bert")
    | within(_SHARED_LAYER + "attention_1/self/", query="query", key="key", value="value")
    | within(_SHARED_LAYER, attention_output="attention_1/output/dense", attention_norm="LayerNorm")
    | within(_SHARED_LAYER + "ffn_1/intermediate/", intermediate="dense", output="output/dense")
    | within(_SHARED_LAYER, output_norm="LayerNorm_1"),
    modules=transformers_modules("albert")
    | within(
        "albert.encoder.albert_layer_groups.0.albert_layers.0.",
        query="attention.query",
        key="attention.key",
        value="attention.value",
        attention_output="attention.dense",
        attention_norm="attention.LayerNorm",
        intermediate="ffn",
        output="ffn_output",
        output_norm="full_layer_layer_norm",
    )
    | within("albert.", projection="encoder.embedding_hidden_mapping_in", pooler="pooler")
    | within("predictions", mlm_dense=".dense", mlm_norm=".LayerNorm", mlm_bias="")
    | {"next_sentence": "sop_classifier.classifier"},
    heads=_EVERY_TASK,
    shares_one_layer=True,
    may_use_sentencepiece=True,
    gelu={"bert4keras": "gelu", "google": "gelu_new"},
    usual_trainer=None,
    model_types=("albert",),
    transformers=InTransformers("albert", "Albert", _EVERY_TASK),
    bert4torch=InBert4torch("albert", (POOLER, MASKED_LM)),  # it crashes on the sentence-order head
)

ELECTRA = Family(
    name="electra",
    title="ELECTRA",
    marks=Marks(has=("electra/encoder/layer_0/",)),
    variables=google_variables("electra")
    | {"projection": "electra/embeddings_project"}
    | within("discriminator_predictions/", discriminator_dense="dense", discriminator_output="dense_1"),
    modules=transformers_modules("electra")
    | {"projection": "electra.embeddings_project"}
    | within("discriminator_predictions.", discriminator_dense="dense", discriminator_output="dense_prediction"),
    heads=(DISCRIMINATOR,),
    left_out={"ELECTRA's generator": "generator"},
    head_size=64,
    gelu={"bert4keras": "gelu", "google": "gelu"},
    model_types=("electra",),
    transformers=InTransformers("electra", "Electra", (DISCRIMINATOR,)),
    bert4torch=None,  # its ELECTRA raises on any config
)

# transformers' BERT cannot factorise its embeddings. ELECTRA's generator is the same model, and can.
SMALL_ROBERTA = Family(
    name="small_roberta",
    title="RoBERTa with factorised embeddings",
    marks=Marks(has=(_LAYERS, _POSITIONS, _PROJECTION)),
    variables=google_variables("bert"),
    modules=transformers_modules("electra")
    | {"projection": "electra.embeddings_project", "mlm_bias": "generator_lm_head"}
    | within("generator_predictions.", mlm_dense="dense", mlm_norm="LayerNorm"),
    heads=_PRETRAINING,
    gelu={"bert4keras": "gelu"},
    model_types=("bert",),
    transformers=InTransformers("electra", "Electra", (MASKED_LM,), only_activation="gelu"),
    bert4torch=InBert4torch("bert", _PRETRAINING, renamed=True),
)

# Under BERT's names, transformers would load the pooler and put a tanh on it. Under these it has no pooler.
SIMBERT = replace(
    SMALL_ROBERTA,
    name="simbert",
    title="SimBERT",
    marks=Marks(has=(_LAYERS, _POSITIONS, _POOLER), yields_to="bert"),
    pooler_activation="linear",
)

ROFORMER = Family(
    name="roformer",
    title="RoFormer",
    marks=Marks(has=(_LAYERS, _NORM), lacks=(_POSITIONS,)),
    variables=google_variables("bert"),
    modules=transformers_modules("roformer"),
    heads=_PRETRAINING,
    positions="rotary",
    may_cut_words=True,
    gelu={"bert4keras": "gelu"},
    model_types=("roformer",),
    transformers=InTransformers("roformer", "RoFormer", (MASKED_LM,)),
    bert4torch=InBert4torch("roformer", _PRETRAINING),
)

ROFORMER_SIM = replace(
    ROFORMER,
    name="roformer_sim",
    title="RoFormer-Sim",
    marks=Marks(has=(_LAYERS, _NORM, _POOLER), lacks=(_POSITIONS,)),
    pooler_activation="linear",
)

ROFORMER_V2 = Family(
    name="roformer_v2",
    title="RoFormer v2",
    marks=Marks(has=(_LAYERS,), lacks=(_POSITIONS, _NORM)),
    # bert4torch crashes when it ties this head, so the release holds the embedding twice.
    variables=google_variables("bert") | {"mlm_decoder": "bert/embeddings/word_embeddings"},
    modules=transformers_modules("roformer"),
    heads=(BARE_MASKED_LM,),
    positions="rotary",
    norm="rms without weights",
    biases=False,
    gelu={"bert4keras": "gelu"},
    model_types=("roformer", "roformer_v2"),
    transformers=None,
    bert4torch=InBert4torch("roformer_v2", (BARE_MASKED_LM,)),
)

ENCODERS = {
    family.name: family
    for family in (BERT, ALBERT, ELECTRA, SMALL_ROBERTA, SIMBERT, ROFORMER, ROFORMER_SIM, ROFORMER_V2)
}

# Relatives that no stock loader computes correctly.
REFUSED = {
    "nezha": Marks(has=(_LAYERS, _NORM), lacks=(_POSITIONS,), config_key="use_relative_position"),
    "gau": Marks(has=("GAU_alpha/",)),
}
