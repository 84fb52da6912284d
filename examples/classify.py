"""Runs an image classifier's release through stock transformers: classify.py RELEASE [PICTURE]"""

import sys

from PIL import Image, ImageDraw
from transformers import logging, pipeline


def traffic_light() -> Image.Image:
    picture = Image.new("RGB", (400, 400), "skyblue")
    draw = ImageDraw.Draw(picture)
    draw.rectangle((190, 320, 210, 400), "gray")
    draw.rounded_rectangle((145, 40, 255, 330), 20, "black")
    for height, colour in ((95, "red"), (185, "orange"), (275, "lime")):
        draw.circle((200, height), 36, colour)
    return picture


logging.set_verbosity_error()
logging.disable_progress_bar()
picture = Image.open(sys.argv[2]) if len(sys.argv) > 2 else traffic_light()
best = pipeline("image-classification", model=sys.argv[1])(picture)[0]
print(f"The picture shows: {best['label']} ({best['score']:.0%})")
