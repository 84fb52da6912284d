"""Full checkpoints of transformers models, as any trainer saved them."""
