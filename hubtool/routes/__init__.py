"""What the tensors of a source mean. Each route recognises its files, and gives a plan and a truth."""
