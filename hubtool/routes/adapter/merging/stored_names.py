"""Puts merged tensors under the names that the base's files use, and names the rule for each one left out."""

from hubtool.gate.names import counterparts
from hubtool.models.layout import Layout
from hubtool.routes.adapter.saved.keys import AdapterTensors
from hubtool.tensors.lazy import LazyTensor, Tensors


def in_the_base_files_names(
    merged: Tensors, layout: Layout, base: Tensors, *, is_new_class: bool
) -> tuple[dict[str, LazyTensor], dict[str, str]]:
    """The release's tensors, and its name for each of the model's. The base's spelling is kept where it can be."""
    stored_name = {name: name for name in merged} | layout.on_disk
    if not layout.is_text_part and (is_new_class or merged.keys() - layout.on_disk.keys()):
        # New tensors have the model's names, and older loaders cannot mix those with names that lack its prefix.
        pairs = counterparts(layout.on_disk.values(), layout.on_disk)
        stored_name |= {name: name for name, disk_name in layout.on_disk.items() if pairs.get(disk_name) == name}
    moved = {disk_name: stored_name[name] for name, disk_name in layout.on_disk.items()}
    dropped = layout.unused_on_disk if is_new_class else ()
    tensors = {moved.get(name, name): tensor for name, tensor in base.items() if name not in dropped}
    return tensors | {stored_name[name]: tensor for name, tensor in merged.items()}, stored_name


def skipped_in_merge(tensors: Tensors, layout: Layout, adapter: AdapterTensors) -> dict[str, str]:
    tied = {name for group in layout.ties for name in group}
    replaced = adapter.saved.keys() | adapter.in_place.keys()
    of_tied = []
    for name in tied:
        module = name.removesuffix(".weight")
        of_tied += [adapter.saved.get(name), adapter.in_place.get(name), adapter.tokens.get(module)]
        of_tied += adapter.parts.get(module, {}).values()
    rules = {
        "not a part of the adapter's class": layout.unused_on_disk,
        "replaced by the adapter": [disk for name, disk in layout.on_disk.items() if name in replaced],
        "the same as a tied tensor": [
            *(layout.on_disk[name] for name in tied & layout.on_disk.keys()),
            *(key for tensor in of_tied if tensor for key in tensor.sources),
        ],
        "peft's second copy of a saved module": [
            key for name in adapter.saved.keys() & adapter.in_place.keys() for key in adapter.in_place[name].sources
        ],
    }
    used = {source for tensor in tensors.values() for source in tensor.sources}
    return {name: rule for rule, names in reversed(rules.items()) for name in names if name not in used}
