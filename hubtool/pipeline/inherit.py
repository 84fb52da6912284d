"""Carries over what an earlier release says of itself, when that release is the source of another build."""

from dataclasses import replace

from hubtool.release.checks import Assumption
from hubtool.release.manifest import Manifest, read_manifest
from hubtool.routes.base import ConvertedModel, Route
from hubtool.routes.language import is_about_language
from hubtool.routes.table import ADAPTER_FAMILIES
from hubtool.tensors.dtypes import is_half
from hubtool.tensors.ops import rounding_without_bias

_REMEDY = (
    "The source is a release that assumes this. To avoid the assumption, build from the files that training saved."
)
_UNVERIFIED = Assumption(
    "the unverified release that this one was made from is the trained model",
    "Build from the files that training saved, or check that release with `hubtool verify`.",
)
_ROUNDED_TO_NEAREST = Assumption(
    "the adapter survived rounding in the release that this one was made from (an earlier hubtool did not check that)",
    "Build from the adapter, or check that release with `hubtool verify`.",
)


def model_of(route: Route) -> ConvertedModel:
    """Returns the converted model, with the assumptions of the release that is its source, if it is one."""
    model, earlier = route.plan(), _source_release(route)
    if earlier is None or earlier.release_format == "adapter":  # an adapter is published as training saved it
        return model
    record = earlier.verification
    inherited = [
        Assumption(assumption.text, _REMEDY) for assumption in record.assumptions if not is_about_language(assumption)
    ]
    is_merge = earlier.family in ADAPTER_FAMILIES or bool(earlier.inferred.get("merged_adapter"))
    if record.level != "forward":
        inherited.append(_UNVERIFIED)
    elif is_merge and not record.results and any(is_half(tensor.dtype) for tensor in model.tensors.values()):
        inherited.append(_ROUNDED_TO_NEAREST)
    if is_merge:  # a merge in float32 would lose its adapter if it were now rounded to nearest
        tensors = {name: rounding_without_bias(tensor, name) for name, tensor in model.tensors.items()}
        model = replace(model, tensors=tensors, inferred=model.inferred | {"merged_adapter": True})
    own = {assumption.text for assumption in (*model.assumptions, *model.caveats)}
    was_merged_into_original = record.is_merged_into_original or earlier.recipe.get("merge_into") == "original"
    return replace(
        model,
        caveats=(*model.caveats, *(assumption for assumption in inherited if assumption.text not in own)),
        is_merged_into_original=model.is_merged_into_original or was_merged_into_original,
    )


def _source_release(route: Route) -> Manifest | None:
    """Returns the manifest beside the source's weights, unless further training has replaced those weights."""
    source = route.fetched["source"]
    if source.manifest_path is None:
        return None
    manifest = read_manifest(source.manifest_path)
    return manifest if manifest.holds_weights_among(source.record.files.values()) else None
