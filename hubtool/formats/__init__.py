"""File formats: TensorFlow checkpoints, torch pickles, safetensors, vocabularies, archives and layer text."""
