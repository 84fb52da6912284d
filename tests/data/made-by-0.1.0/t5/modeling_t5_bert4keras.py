"""T5 as bert4keras trains it: the decoder's relative position bias is added to cross-attention too."""

from typing import Any

from transformers import T5ForConditionalGeneration
from transformers.models.t5 import modeling_t5

# Until T5 had pluggable attention, it applied the padding mask only where it made the bias itself.
_MASK_RIDES_ON_BIAS = not hasattr(modeling_t5, "eager_attention_forward")


class CrossBiasBlock(modeling_t5.T5Block):  # type: ignore[misc]
    """The decoder's first block. The stack hands the bias that it returns to all the later ones."""

    def forward(
        self,
        hidden_states: Any,
        attention_mask: Any = None,
        position_bias: Any = None,
        encoder_hidden_states: Any = None,
        encoder_attention_mask: Any = None,
        encoder_decoder_position_bias: Any = None,
        **kwargs: Any,
    ) -> Any:
        bias = encoder_decoder_position_bias
        if bias is None and encoder_hidden_states is not None:
            cache = next((kwargs[key] for key in ("cache", "past_key_values") if kwargs.get(key) is not None), None)
            seen = 0 if cache is None else int(cache.get_seq_length())
            queries, keys = seen + hidden_states.shape[1], encoder_hidden_states.shape[1]
            bias = self.layer[0].SelfAttention.compute_bias(queries, keys, device=hidden_states.device)[:, :, seen:]
            if _MASK_RIDES_ON_BIAS and encoder_attention_mask is not None:
                bias = bias + encoder_attention_mask[..., :keys]
        return super().forward(
            hidden_states, attention_mask, position_bias, encoder_hidden_states, encoder_attention_mask, bias, **kwargs
        )


class T5Bert4kerasForConditionalGeneration(T5ForConditionalGeneration):  # type: ignore[misc]
    _auto_class = "AutoModelForSeq2SeqLM"  # makes transformers 4 save this file with the model
    _no_split_modules = ["T5Block", "CrossBiasBlock"]  # noqa: RUF012

    def __init__(self, config: Any) -> None:
        super().__init__(config)
        self.decoder.block[0].__class__ = CrossBiasBlock  # it has the same weights, so only its behaviour changes
