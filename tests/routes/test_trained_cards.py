"""Cards of real training runs. The libraries' own READMEs are the oracle, and every snippet is run."""

import json
import re
import shutil
from pathlib import Path

import numpy as np
import peft
import pytest
import torch
import transformers as T
from huggingface_hub import ModelCard
from PIL import Image

from tests.support import trained_runs
from tests.support.peft_cases import BASES
from tests.support.plain import UNVERIFIED, edit_json, run_snippets
from tests.support.shrunken_tasks import shrunken_for
from tests.support.sounds import write_wav

BOILERPLATE = (
    "More information needed",
    "More Information Needed",
    "proofread",
    "None]",
    'model="None"',
    "from scratch",
)


@pytest.fixture(scope="module")
def trainer_output(tmp_path_factory):
    return trained_runs.trainer_run(tmp_path_factory.mktemp("trainer"))


@pytest.fixture
def card_of(cli):
    def convert(checkpoint, *flags):
        cli("convert", checkpoint, "--out", "out", "--set", "name=tuned", *flags)
        card = ModelCard.load("out/README.md")
        card.validate()
        assert card.text.startswith("\n# tuned\n")
        assert [text for text in (*BOILERPLATE, str(checkpoint.parent)) if text in card.content] == []
        return card

    return convert


def figures_in(text):
    """The items of lists and the rows of tables, which is where the libraries put what they know of a run."""
    return {
        line.strip() for line in re.sub(r"<!--.*?-->", "", text, flags=re.S).split("\n") if re.match(r" *[-*|] ", line)
    }


def scores(card):
    return [(result.dataset_type, result.metric_type, result.metric_value) for result in card.data.eval_results]


def test_trainer(trainer_output, card_of, tmp_path, capfd):
    output = Path(shutil.copytree(trainer_output, tmp_path / "run" / "output"))
    readme = output / "README.md"
    mine = "Tells `<good>` reviews from bad ones."
    readme.write_text(readme.read_text().replace("More information needed", mine, 1))
    theirs, card = ModelCard.load(readme), card_of(output)
    assert f"## Model description\n\n{mine}" in card.text and "Intended uses" not in card.text
    assert "- learning_rate: 0.03" in figures_in(theirs.text) <= figures_in(card.text)
    assert scores(card) == scores(theirs) != [] and "Film reviews" in card.text
    assert (card.data.datasets, card.data.language, card.data.library_name) == (
        ["tester/reviews"],
        ["en"],
        "transformers",
    )
    assert "| Labels | good, bad |" in card.text and "| Context length | 512 tokens |" in card.text
    pipe = run_snippets("out/README.md", "out")[0]["pipe"]
    assert sorted(capfd.readouterr().out.split()[::2]) == ["bad", "good"]
    assert f"| {pipe.model.num_parameters():,} parameters" in card.text


def test_trainers_checkpoint_has_a_blank_readme_and_a_log(trainer_output, card_of):
    checkpoint = trainer_output / "checkpoint-4"
    text = card_of(checkpoint, *UNVERIFIED).text
    for name in ("loss", "accuracy"):
        assert f"| {name} | {trained_runs.last_logged(checkpoint, f'eval_{name}'):.4g} |" in text
    assert "| Steps | 4 |" in text and "runtime" not in text
    assert re.findall(r"^#+ (.*)", text, re.M) == ["tuned", "Use", "This release", "Training"]


def test_trl(card_of, tmp_path):
    output = trained_runs.trl_run(tmp_path / "run")
    theirs, card = ModelCard.load(output / "README.md"), card_of(output, "--set", "include_adapter=true")
    assert figures_in(theirs.text) <= figures_in(card.text) and {"trl", "sft"} <= set(card.data.tags)
    assert "trained with SFT" in card.text and theirs.text[theirs.text.index("```bibtex") :] in card.text
    assert f"| loss | {trained_runs.last_logged(output, 'eval_loss'):.4g} |" in card.text
    [ran] = run_snippets("out/README.md", "out")
    assert ran["messages"][0]["role"] == "user"
    base = T.AutoModelForCausalLM.from_pretrained(output.parent / "base")
    unmerged, ids = peft.PeftModel.from_pretrained(base, "out", subfolder="adapter"), torch.tensor([[4, 9, 11, 5]])
    torch.testing.assert_close(unmerged(ids).logits, ran["pipe"].model(ids).logits, atol=1e-4, rtol=1e-4)


def test_sentence_transformers(card_of, tmp_path):
    output = trained_runs.sentence_transformers_run(tmp_path / "run")
    theirs, card = ModelCard.load(output / "README.md"), card_of(output, "--set", "card.samples=true")
    lost = figures_in(theirs.text) - figures_in(card.text)
    assert all(re.search(r"\(https://(sbert\.net\)|github\.com|huggingface\.co/(blog|models))", line) for line in lost)
    assert "- `learning_rate`: 0.03" in card.text and scores(card) == scores(theirs) != []
    for key in ("library_name", "pipeline_tag", "widget", "license", "language"):
        assert card.data[key] == theirs.data[key]
    [ran] = run_snippets("out/README.md", "out")
    assert set(ran["sentences"]) <= set(trained_runs.SENTENCES) and ran["embeddings"].shape == (3, 16)

    edit_json(output / "config_sentence_transformers.json", prompts={"query": "user "})
    card_of(output, *UNVERIFIED)
    [ran] = run_snippets("out/README.md", "out")
    np.testing.assert_allclose(ran["query"], ran["model"].encode(f"user {ran['sentences'][0]}"), atol=1e-6)


def _bert(model_class, **settings):
    def make(folder):
        trained_runs.save_base(folder, model_class, trained_runs.word_tokenizer(), **settings)
        return model_class.from_pretrained(folder), ["query"]

    return make


def _from_cases(name, targets, *preparers):
    def make(folder):
        model = BASES[name]()
        for part in (model, *(preparer() for preparer in preparers)):
            part.save_pretrained(folder)
        return type(model).from_pretrained(folder), targets

    return make


def _letters():
    Path("letters.json").write_text(str({chr(65 + n): n for n in range(26)} | {"|": 26}).replace("'", '"'))
    return T.Wav2Vec2CTCTokenizer("letters.json")


def _detector(folder):
    sizes = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = T.YolosConfig(**sizes, image_size=[32, 32], num_detection_tokens=2, id2label={0: "cat"})
    model = T.YolosForObjectDetection(config)
    model.class_labels_classifier.layers[-1].bias.data = torch.tensor([9.0, 0.0])
    for part in (model, T.YolosImageProcessor(size={"height": 32, "width": 32})):
        part.save_pretrained(folder)
    return type(model).from_pretrained(folder), ["dense"]


def _listener(folder):
    model = T.Wav2Vec2ForSequenceClassification(BASES["wav2vec2"]().config)
    for part in (model, T.Wav2Vec2FeatureExtractor()):
        part.save_pretrained(folder)
    return type(model).from_pretrained(folder), ["q_proj"]


def _chat_about_pictures(folder):
    tokenizer = trained_runs.word_tokenizer(extra_special_tokens={"image_token": "<image>"})
    template = "{% for part in messages[0].content %}{{ part.text or '<image>' }} {% endfor %}assistant"
    pictures = T.CLIPImageProcessor(size={"shortest_edge": 8}, crop_size=8)
    processor = T.LlavaProcessor(pictures, tokenizer, 4, "default", template, num_additional_image_tokens=1)
    sizes = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2, "num_attention_heads": 2}
    vision, text = T.CLIPVisionConfig(**sizes, image_size=8, patch_size=4), T.LlamaConfig(**sizes, vocab_size=64)
    config = T.LlavaConfig(vision_config=vision, text_config=text, image_token_index=tokenizer.image_token_id)
    for part in (T.LlavaForConditionalGeneration(config), processor):
        part.save_pretrained(folder)
    return T.LlavaForConditionalGeneration.from_pretrained(folder), ["gate_proj"]


TASKS = {
    "object-detection": (_detector, r"cat \{'xmin"),
    "audio-classification": (_listener, r"LABEL_1 0\."),
    "image-text-to-text": (_chat_about_pictures, r"\n"),
    "token-classification": (_bert(T.BertForTokenClassification, id2label={0: "B-PER", 1: "B-LOC"}), r" (PER|LOC) 0\."),
    "fill-mask": (_bert(T.BertForMaskedLM), r"\S+ 0\.\d+"),
    "question-answering": (_bert(T.BertForQuestionAnswering), r"\n"),
    "feature-extraction": (_bert(T.BertModel), r"\[1, 6, 16\]"),
    "text-generation": (_from_cases("t5", ["q"], trained_runs.word_tokenizer), r"\n"),
    "image-classification": (
        _from_cases("vit", "all-linear", lambda: T.ViTImageProcessor(size={"height": 8, "width": 8})),
        r"LABEL_1 0\.",
    ),
    "automatic-speech-recognition": (
        _from_cases("wav2vec2", ["q_proj"], T.Wav2Vec2FeatureExtractor, _letters),
        "[A-Z]",
    ),
}


@pytest.mark.parametrize("task", TASKS)
def test_snippet_takes_an_input_that_fits_the_task(task, card_of, tmp_path, capfd):
    if task in ("automatic-speech-recognition", "audio-classification") and not shutil.which("ffmpeg"):
        pytest.skip("transformers reads audio files with ffmpeg")
    torch.manual_seed(0)
    make, printed = TASKS[task]
    model, targets = make(tmp_path / "run" / "base")
    peft.get_peft_model(model, peft.LoraConfig(target_modules=targets, init_lora_weights=False)).save_pretrained(
        tmp_path / "run" / "adapter"
    )
    Image.new("RGB", (40, 30), "teal").save("photo.jpg")
    write_wav("speech.wav", np.sin(np.arange(8000) ** 1.2 / 9))
    assert card_of(tmp_path / "run" / "adapter", *UNVERIFIED).data.pipeline_tag == task
    capfd.readouterr()
    run_snippets("out/README.md", "out")
    assert re.search(printed, capfd.readouterr().out)


def _speaker():
    Path("letters.json").write_text(json.dumps({letter: n for n, letter in enumerate("_ abcdefghijklmnopqrstuvwxyz")}))
    return [T.VitsTokenizer("letters.json", pad_token="_", unk_token="_", phonemize=False)]


def _of_pictures(processor, *others):
    size = {"shortest_edge": 64} if processor in ("CLIP", "VideoMAE") else {"height": 64, "width": 64}
    made = getattr(T, f"{processor}ImageProcessor")(size=size, crop_size={"height": 64, "width": 64})
    return [made, *others]


def _write_video(path):
    import av

    with av.open(path, "w") as file:
        stream = file.add_stream("mpeg4", rate=8, width=64, height=64)
        for shade in range(24):
            file.mux(stream.encode(av.VideoFrame.from_image(Image.new("RGB", (64, 64), (shade * 9, 0, 0)))))
        file.mux(stream.encode())


# By tag: the sweep's task and class, the files that prepare an input, and what the snippet prints.
OTHER_TASKS = {
    "text-to-speech": ("speech synthesis", "VitsModel", _speaker, "16000"),
    "video-classification": (
        "video",
        "VideoMAEForVideoClassification",
        lambda: _of_pictures("VideoMAE"),
        r"LABEL_1 0\.",
    ),
    "image-segmentation": (
        "segmentation",
        "SegformerForSemanticSegmentation",
        lambda: _of_pictures("Segformer"),
        r"\(40, 30\)",
    ),
    "depth-estimation": ("depth", "GLPNForDepthEstimation", lambda: _of_pictures("DPT"), ""),
    "zero-shot-image-classification": (
        "image and text pairs",
        "CLIPModel",
        lambda: _of_pictures("CLIP", trained_runs.word_tokenizer()),
        r"a dog 0\.",
    ),
    "zero-shot-object-detection": (
        "detection",
        "OwlViTForObjectDetection",
        lambda: _of_pictures("OwlViT", trained_runs.word_tokenizer()),
        "",
    ),
    "image-to-text": ("encoder-decoder pairs", "vit+trocr", list, ""),
    "time-series-forecasting": ("time series", "PatchTSTForPrediction", list, ""),
}


@pytest.mark.parametrize("tag", OTHER_TASKS)
def test_tag_and_snippet_of_a_full_checkpoint(tag, card_of, tmp_path, capfd):
    if tag == "video-classification" and not shutil.which("ffmpeg"):
        pytest.skip("torchcodec reads videos with ffmpeg's libraries")
    task, name, preparers, printed = OTHER_TASKS[tag]
    model = shrunken_for(task, name)[0]
    size = getattr(getattr(model.config, "vision_config", None), "image_size", 64)
    for part in (model, *preparers()):
        if isinstance(part, T.OwlViTImageProcessor):
            part.size = part.crop_size = {"height": size, "width": size}
        part.save_pretrained(tmp_path / "run" / "model")
    Image.new("RGB", (40, 30), "teal").save("photo.jpg")
    _write_video("clip.mp4")
    card = card_of(tmp_path / "run" / "model", *UNVERIFIED)
    assert card.data.pipeline_tag == tag and ("pipeline(" in card.text) == (preparers is not list)
    capfd.readouterr()
    run_snippets("out/README.md", "out")
    assert re.search(printed, capfd.readouterr().out)
    assert Path("depth.png").exists() == (tag == "depth-estimation")
