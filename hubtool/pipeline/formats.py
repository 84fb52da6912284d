"""Splits a recipe that lists several formats into one for each, and checks what each format needs."""

from hubtool.common.errors import InputError, did_you_mean
from hubtool.common.extras import require
from hubtool.formats.base import exporter_for
from hubtool.recipes.schema import Recipe
from hubtool.release.checks import Level
from hubtool.release.formats import FORMATS, formats_in, place_of
from hubtool.routes.base import VERIFY_NONE_ADVICE


def recipes_by_format(recipe: Recipe) -> dict[str, Recipe]:
    """Returns one recipe for each format, without the options that it ignores. Raises if all ignore one."""
    formats = formats_in(recipe.format)
    _refuse_unknown_types(recipe, formats)
    formats_in(",".join([*formats, *recipe.related]))
    recipes, unused = {}, []
    for format in formats:
        exporter = exporter_for(format)
        types = [name for name in recipe.quant_types if name in exporter.quant_types]
        repo = recipe.repo and place_of(recipe.repo, format, formats)
        own = recipe.model_copy(update={"format": format, "quantize": ",".join(types) or None, "repo": repo})
        unused.append(exporter.unused_options(own))
        recipes[format] = own.model_copy(update={key: Recipe.model_fields[key].default for key in unused[-1]})
    for key, message in unused[0].items():
        if all(key in keys for keys in unused):
            raise InputError(message)
    return recipes


def _refuse_unknown_types(recipe: Recipe, formats: list[str]) -> None:
    known = [name for format in formats for name in exporter_for(format).quant_types]
    unknown = [name for name in recipe.quant_types if name not in known]
    if not unknown:
        return
    if known:
        raise InputError(
            f"hubtool does not quantize to '{unknown[0]}'.{did_you_mean(unknown[0], known)} "
            f"The types are {', '.join(dict.fromkeys(known))}."
        )
    for format in formats:
        advice = exporter_for(format).unused_options(recipe).get("quantize")
        if advice:
            raise InputError(advice)
    quantizing = [format for format in FORMATS if exporter_for(format).quant_types]
    fitting = [format for format in quantizing if unknown[0] in exporter_for(format).quant_types] or quantizing
    raise InputError(
        f"--quantize does not apply to {' or '.join(formats)}. Add {' or '.join(fitting)} to --format, or leave out "
        "--quantize."
    )


def require_tools_of_format(recipe: Recipe, level: Level) -> None:
    spec = FORMATS[recipe.format]
    if spec.extra:
        require(spec.extra, spec.modules, f"--format {recipe.format}")
    if spec.extra and level != "none":
        require(spec.extra, spec.runtime_modules, f"Verifying a release in {spec.runtime}", VERIFY_NONE_ADVICE)
    exporter_for(recipe.format).require_programs(recipe, level)


def disk_ratio(recipe: Recipe) -> int:
    """Returns about how many bytes a build writes for each byte of a source, whose type is not yet known."""
    return FORMATS[recipe.format].disk_ratio + len(recipe.quant_types) // 2 + (recipe.dtype == "float32")


def keeps_adapter(recipe: Recipe) -> bool:
    return any(FORMATS[format].keeps_adapter for format in formats_in(recipe.format))
