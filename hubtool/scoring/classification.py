"""The accuracy of a text or image classifier."""

import re
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from hubtool.common.errors import InputError, first_few
from hubtool.common.frameworks import timm, transformers
from hubtool.release.scores import ACCURACY
from hubtool.runtimes.image_models import preprocessing_in
from hubtool.runtimes.torchvision import transforms_for
from hubtool.scoring.base import Predictor, Sample, SideFiles, Task
from hubtool.scoring.rows import ChosenRows, Columns, Row

TEXT_PAIRS = [("text", "text_pair"), ("sentence1", "sentence2"), ("premise", "hypothesis"), ("question", "sentence")]
SINGLE_TEXTS = [("text",), ("sentence",)]
_LABEL_COLUMNS = ("label", "labels")


class _Classification(Task):
    def predict(self, predictor: Predictor, inputs: Sequence[Any]) -> Iterator[Any]:
        return (int(logits.argmax()) for logits in predictor.logits(inputs))

    def metrics(self, samples: Sequence[Sample], results: Sequence[Any], trained: Sequence[Any]) -> dict[str, float]:
        return {
            ACCURACY: sum(sample.target == found for sample, found in zip(samples, results, strict=True)) / len(samples)
        }

    def _labels(self, chosen: ChosenRows, column: str) -> list[int]:
        config = self.files.json("config.json")
        if config.get("problem_type") in ("multi_label_classification", "regression"):
            raise InputError("hubtool scores only classifiers that give one label to a sample. Leave out --samples.")
        by_number = config.get("id2label") or {}
        names = config.get("label_names") or [by_number[key] for key in sorted(by_number, key=int)]
        names = names or [
            f"LABEL_{number}" for number in range(config.get("num_classes") or config.get("num_labels") or 2)
        ]
        return _label_numbers(chosen, column, [str(name) for name in names])


def _label_numbers(chosen: ChosenRows, column: str, names: list[str]) -> list[int]:
    """Returns the model's number for each row's label. A label is taken for a name first, and then for a number."""
    # ImageNet's names are lists, such as "tench, Tinca tinca".
    by_name = {part.strip().casefold(): number for number, name in enumerate(names) for part in name.split(",")}
    by_name |= {name.casefold(): number for number, name in enumerate(names)}
    by_name |= {name: number for number, name in enumerate(names)}
    classes = chosen.class_names
    if len(classes) == len(names) and all(re.fullmatch(r"(LABEL_)?\d+", name) for name in names):
        by_name = {name: number for number, name in enumerate(classes) if not name.isdigit()} | by_name
    has_same_names = any(name in by_name or name.casefold() in by_name for name in classes)
    typed = []
    for row in chosen.rows:
        value = row.values.get(column)
        is_class_number = has_same_names and isinstance(value, int) and 0 <= value < len(classes)
        typed.append(
            classes[row.values[column]] if is_class_number else re.sub(r"^(\d+)\.0$", r"\1", row.text(column).strip())
        )
    numbers = []
    for row, label in zip(chosen.rows, typed, strict=True):
        number = by_name.get(label, by_name.get(label.casefold()))
        has_numbers_for_names = any(name.isdigit() for name in names)
        if number is None and label.isdecimal() and int(label) < len(names) and not has_numbers_for_names:
            number = int(label)
        if number is None:
            raise row.error(f"has the label {label!r}, which the model lacks. Its labels are {first_few(names, 12)}.")
        numbers.append(number)
    return numbers


def tokenized(files: SideFiles, row: Row, columns: Columns, scratch: Path) -> tuple[Path, bool]:
    """Saves the model's inputs for a text or a pair. Returns the file, and whether the text was cut."""
    tokenizer, limit, texts = files.tokenizer(), files.longest_input(), [row.text(column) for column in columns]
    inputs = tokenizer(*texts, truncation=True, max_length=limit, return_tensors="np")
    np.savez(scratch / f"{row.number}.npz", **{name: values.astype(np.int64) for name, values in inputs.items()})
    return scratch / f"{row.number}.npz", len(tokenizer(*texts)["input_ids"]) > limit


class TextClassification(_Classification):
    def samples(self, chosen: ChosenRows, scratch: Path) -> list[Sample]:
        label_column = next((name for name in _LABEL_COLUMNS if name in chosen.columns), _LABEL_COLUMNS[0])
        *texts, _ = chosen.first_present([(*form, label_column) for form in (*TEXT_PAIRS, *SINGLE_TEXTS)])
        samples = []
        for row, label in zip(chosen.rows, self._labels(chosen, label_column), strict=True):
            path, is_cut = tokenized(self.files, row, tuple(texts), scratch)
            samples.append(Sample(row.number, path, label, is_cut))
        return samples


class ImageClassification(_Classification):
    def samples(self, chosen: ChosenRows, scratch: Path) -> list[Sample]:
        from PIL import Image, ImageOps

        forms = [(picture, label) for label in _LABEL_COLUMNS for picture in ("image", "file_name")]
        picture_column, label_column = chosen.first_present(
            forms, "Or put each class's pictures in a folder of its name."
        )
        prepare, samples = self._preprocessing(), []
        for row, label in zip(chosen.rows, self._labels(chosen, label_column), strict=True):
            path, media = row.file(picture_column)
            try:
                with Image.open(path) as file:
                    picture = ImageOps.exif_transpose(file).convert("RGB")
            except (OSError, ValueError, Image.DecompressionBombError):
                raise row.error(f"names {media.name}, which is not a picture. Fix the row.") from None
            np.savez(scratch / f"{row.number}.npz", pixel_values=prepare(picture).numpy()[None])
            samples.append(Sample(row.number, scratch / f"{row.number}.npz", label))
        return samples

    def _preprocessing(self) -> Callable[[Any], Any]:
        config = self.files.json("config.json")
        if steps := preprocessing_in(config):
            return transforms_for(steps)  # type: ignore[no-any-return]
        if "pretrained_cfg" in config:
            settings = timm.data.resolve_data_config(pretrained_cfg=config["pretrained_cfg"])
            transform, mode = timm.data.create_transform(**settings), "L" if settings["input_size"][0] == 1 else "RGB"
            return lambda picture: transform(picture.convert(mode))
        if not (self.files.json("preprocessor_config.json") or self.files.json("processor_config.json")):
            raise InputError("Scoring needs an image processor, and the source has none. Pass its base with --base.")
        trust = self.files.trust_remote_code
        processor = transformers.AutoImageProcessor.from_pretrained(self.files.folder, trust_remote_code=trust)
        return lambda picture: processor(picture, return_tensors="pt")["pixel_values"][0]
