"""What the tensors of a source mean. Each route recognises its files, and plans the converted model."""
