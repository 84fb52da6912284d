"""What any transformers model needs, adapter or not: its layout, inputs, settings and side files."""
