"""Speech from the espeak-ng program, so that the example needs no recordings."""

import subprocess

import numpy as np

RATE = 16_000
_ESPEAK_RATE, _WAV_HEADER_BYTES = 22_050, 44


def spoken(text: str, voice: str) -> np.ndarray:
    wav = subprocess.run(["espeak-ng", "-v", voice, "-s", "150", "--stdout", text], capture_output=True, check=True)
    samples = np.frombuffer(wav.stdout[_WAV_HEADER_BYTES:], "<i2") / 2**15
    moments = np.arange(0, len(samples), _ESPEAK_RATE / RATE)
    return np.interp(moments, np.arange(len(samples)), samples).astype(np.float32)
