"""The head that `run_classifier` trains: whether it is one, and the names of its classes."""

from hubtool.routes.tensorflow.encoder.family import Family
from hubtool.routes.tensorflow.source import TfSource
from hubtool.runtime.errors import InputError
from hubtool.runtime.progress import log


def refuse_token_classifier(source: TfSource, family: Family) -> None:
    """Scripts that tag tokens keep the head's name. Adam has state only for what it trained, which gives them away."""
    encoder, pooler = (family.variables[part].format(0) + "/kernel/adam_m" for part in ("output", "pooler"))
    if source.has(encoder) and not source.has(pooler):
        raise InputError(
            f"{source.checkpoint.prefix} has optimizer state for its layers but not for its pooler, so its head is not "
            "run_classifier's, and probably tags each token. Remove the head's variables to release the encoder alone."
        )


def class_names(source: TfSource, classes: int | None) -> list[str] | None:
    given = source.recipe.labels
    if classes is None:
        if given:
            raise InputError(
                f"labels names a classifier's classes, and {source.checkpoint.prefix} has none. Remove it."
            )
        return None
    stated = _in_config(source, classes) or [f"LABEL_{index}" for index in range(classes)]
    if given and are_named(stated) and stated != given:
        raise InputError(
            f"labels is {given}, but id2label in {source.origin('id2label')} gives {stated}. Remove the wrong one."
        )
    labels = given or stated
    if len(labels) != classes or len(set(labels)) != classes:
        raise InputError(
            f"There are {len(set(labels))} different labels in {len(labels)}, but {source.checkpoint.prefix} has "
            f"{classes} classes. Give one for each, in the order of the training script's get_labels()."
        )
    if not are_named(labels):
        log.warning(f"The {classes} classes have no names. Give them, in their order, with --set labels=NAME,NAME,...")
    return labels


def are_named(labels: list[str] | None) -> bool:
    return any(label != f"LABEL_{index}" for index, label in enumerate(labels or ()))


def _in_config(source: TfSource, classes: int) -> list[str] | None:
    if (by_id := source.config.get("id2label")) is None:
        return None
    if not isinstance(by_id, dict) or by_id.keys() != {str(index) for index in range(classes)}:
        raise InputError(
            f"id2label in {source.origin('id2label')} must name each class from 0 to {classes - 1}. Correct it."
        )
    return [str(by_id[str(index)]) for index in range(classes)]
