"""Whisper in CTranslate2's format, for faster-whisper."""
