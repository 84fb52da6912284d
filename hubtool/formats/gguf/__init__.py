"""GGUF, the one-file format of llama.cpp. `format` can be imported without the `gguf` extra."""
