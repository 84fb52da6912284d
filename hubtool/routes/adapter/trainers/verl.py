"""verl. Its LoRA lies inside each rank's share of the model, so the route for checkpoints reads these files."""

from collections.abc import Mapping

from hubtool.checkpoints.accounting import advice_to_ignore, is_ignored
from hubtool.checkpoints.tree import Tree, fetch_one
from hubtool.common.errors import InputError
from hubtool.common.files import read_json
from hubtool.recipes.schema import Recipe

_COPY_FOR_PEFT = "lora_adapter/"
_SETTINGS = ("lora_train_meta.json", f"{_COPY_FOR_PEFT}adapter_config.json")


def saved_alpha(tree: Tree, recipe: Recipe, ranks: Mapping[str, int]) -> tuple[str, float] | None:
    """Returns the file that holds the LoRA's alpha, and that alpha. Raises if the recipe or the ranks contradict it."""
    for name in _SETTINGS:
        values = read_json(fetch_one(tree, name)) if name in tree.names and not is_ignored(name, recipe.ignore) else {}
        alpha = values.get("lora_alpha")
        if not isinstance(alpha, int | float) or alpha <= 0:  # verl writes 0 where it does not know
            continue
        if values.get("r") not in (None, *ranks.values()):
            raise InputError(
                f"{name} in {tree.label} is of a LoRA of rank {values['r']}, and the weights are not. If it is "
                f"another run's: {advice_to_ignore([name])}"
            )
        if recipe.lora_alpha not in (None, alpha):
            raise InputError(
                f"Training saved lora_alpha={alpha:g} in {name}, and not {recipe.lora_alpha:g}. Remove yours."
            )
        return name, alpha
    return None


def copies_for_peft(tree: Tree) -> list[str]:
    return [name for name in tree.names if name.startswith(_COPY_FOR_PEFT)]
