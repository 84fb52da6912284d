"""A full checkpoint of each class for the tasks beyond text, through verification and then the ordinary loader.

`make test` takes a sample, and `make test-architectures` takes them all.
"""

import os

import pytest
import torch

from tests.support.shrunken_tasks import CLASSES, outputs_of, shrunken_for

SAMPLE = [
    *("VideoMAEForVideoClassification", "SpeechT5ForTextToSpeech", "VitsModel", "YolosForObjectDetection"),
    *("SegformerForSemanticSegmentation", "GLPNForDepthEstimation", "CLIPModel", "vit+trocr", "InformerForPrediction"),
    *("Molmo3ForConditionalGeneration", "Lfm3VlForConditionalGeneration", "wav2vec2+bert"),
]
CASES = [
    (task, name)
    for task, names in CLASSES.items()
    for name in names
    if name in SAMPLE or os.environ.get("EVERY_ARCHITECTURE")
]


@pytest.mark.parametrize("task, name", CASES)
def test_the_release_is_the_saved_model(task, name, cli):
    if (made := shrunken_for(task, name)) is None:
        assert name not in SAMPLE
        pytest.skip("it does not shrink")
    model, inputs = made
    try:
        model.save_pretrained("checkpoint")
        expected = outputs_of(type(model).from_pretrained("checkpoint", dtype=torch.float32), inputs)
        torch.testing.assert_close(expected, outputs_of(model, inputs))
    except Exception as error:
        assert name not in SAMPLE
        pytest.skip(f"transformers cannot save and load it: {str(error)[:100]}")

    cli("convert", "checkpoint", "--out", "out")
    released, report = type(model).from_pretrained("out", dtype=torch.float32, output_loading_info=True)
    assert not report["missing_keys"] and not report["mismatched_keys"]
    torch.testing.assert_close(outputs_of(released, inputs), expected)
