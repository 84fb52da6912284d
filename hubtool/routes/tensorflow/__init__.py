"""TensorFlow checkpoints. Each family is a table of names, a config translation and a reference forward pass."""
