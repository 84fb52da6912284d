"""CTranslate2, the format in which faster-whisper runs Whisper."""
