"""Transcribes a sentence that training never heard, with each model: transcribe.py MODEL..."""

import sys

from speech import spoken
from transformers import logging, pipeline

logging.set_verbosity_error()
logging.disable_progress_bar()
sound = spoken("Ask hubtool to turn my LoRA into safetensors.", "en-us")
for model in sys.argv[1:]:
    text = pipeline("automatic-speech-recognition", model=model)(sound, generate_kwargs={"language": "en"})["text"]
    print(f"{model}:{text}")
