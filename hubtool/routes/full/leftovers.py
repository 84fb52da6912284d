"""Tensors that a checkpoint may hold and that its class has no place for."""

import re

from hubtool.checkpoints.wrappers import trainers_rule_for

# Older versions of transformers saved these, and today's classes compute them from the config.
_STALE = re.compile(r"(.*\.)?(position_ids|token_type_ids|inv_freq|masked_bias|causal_mask|(attn|attention)\.bias)")
# Heads of pretraining, which a saved model often keeps. No output depends on them.
_PRETRAINING = re.compile(r"(.*\.)?(pooler|cls\.seq_relationship|cls\.predictions|lm_head|mtp)\..*")


def rule_for(name: str) -> str | None:
    """The rule that leaves out a tensor of no use to the class."""
    return "a buffer that today's class computes" if _STALE.fullmatch(name) else trainers_rule_for(name)


def is_from_pretraining(name: str) -> bool:
    return bool(_PRETRAINING.fullmatch(name))
