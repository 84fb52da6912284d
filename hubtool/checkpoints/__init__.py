"""How tensors lie in files: safetensors, torch pickles and TensorFlow checkpoints, in folders or archives."""
