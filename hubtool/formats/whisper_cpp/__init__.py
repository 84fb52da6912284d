"""whisper.cpp's own format, GGML."""
