"""How tensors lie in files: safetensors, torch pickles, DCP, ZeRO and TensorFlow, in folders or archives."""
