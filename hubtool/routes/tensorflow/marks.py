"""How a family is recognised, and choosing among those that fit a checkpoint."""

from collections.abc import Mapping
from dataclasses import dataclass

from hubtool.common.errors import InputError, first_few
from hubtool.common.progress import log
from hubtool.routes.tensorflow.source import TfSource

ANY_FAMILY = "tensorflow"


@dataclass(frozen=True)
class Marks:
    has: tuple[str, ...]
    """Prefixes that must each start some variable's name."""
    lacks: tuple[str, ...] = ()
    config_key: str | None = None
    """A key that the family's config turns on, if the variables alone do not tell it from another family."""
    yields_to: str | None = None
    """A far commoner family. When both fit, this one is taken only if the user names it."""

    def fit(self, source: TfSource) -> bool:
        if not all(map(source.has_scope, self.has)) or any(map(source.has_scope, self.lacks)):
            return False
        return self.config_key is None or source.config_file is None or self.stated_in(source)

    def stated_in(self, source: TfSource) -> bool:
        return self.config_key is not None and bool(source.config.get(self.config_key))


def choose_family(source: TfSource, families: Mapping[str, Marks], refused: Mapping[str, Marks]) -> str:
    where, named = source.checkpoint.prefix, source.recipe.family
    all_families = {**families, **refused}
    fitting = [name for name, marks in all_families.items() if marks.fit(source)]
    fitting = [name for name in fitting if all_families[name].stated_in(source)] or fitting
    if not fitting:
        raise InputError(
            f"No family knows the variables of {where}: {first_few(source.checkpoint.variables) or 'it has none'}. "
            f"hubtool converts whole checkpoints of {', '.join(families)}, under their authors' names."
        )
    if not (possible := [name for name in fitting if name in families]):
        raise InputError(
            f"{where} is a {fitting[0].upper()} checkpoint. No stock loader computes {fitting[0].upper()} correctly, "
            "so hubtool does not convert it. Keep running it in bert4keras."
        )
    if named and named != ANY_FAMILY:
        if named not in possible:
            raise InputError(f"{where} is a {' or '.join(possible)} checkpoint, not {named}. Check the source.")
        return named
    rare = [name for name in possible if families[name].yields_to in possible]
    likely = [name for name in fitting if name not in rare]
    if len(likely) > 1:
        ways = " or ".join(f"--set family={name}" for name in possible)
        others = "".join(f" hubtool does not convert {name.upper()}." for name in likely if name in refused)
        raise InputError(
            f"The variables of {where} fit {' and '.join(likely)}, which compute different things. "
            f"Say which it is: {ways}.{others}"
        )
    for name in rare:
        log.info(
            f"Assuming that it is {likely[0]}. If it is {name}, which has the same variables, pass --set family={name}."
        )
    return likely[0]
