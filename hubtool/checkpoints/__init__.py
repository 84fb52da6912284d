"""Readers of checkpoint files: safetensors, torch pickles, DCP, ZeRO and TensorFlow, in folders or archives."""
