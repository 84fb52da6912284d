import wave


def write_wav(path, samples):
    """From values between -1 and 1, at 16 kHz."""
    with wave.open(str(path), "wb") as sound:
        sound.setparams((1, 2, 16_000, 0, "NONE", ""))
        sound.writeframes((samples * 32_000).astype("<i2").tobytes())
